/* The few names of MLU-OPS that the adapter in docs/mluop.md uses. */
#pragma once
#include <stdint.h>

#include "cnrt.h"

typedef enum {
  MLUOP_STATUS_SUCCESS,
  MLUOP_STATUS_NOT_INITIALIZED,
  MLUOP_STATUS_BAD_PARAM = 30,
  MLUOP_STATUS_NOT_SUPPORTED
} mluOpStatus_t;
typedef enum {
  MLUOP_DTYPE_INVALID,
  MLUOP_DTYPE_FLOAT,
  MLUOP_DTYPE_INT32,
  MLUOP_DTYPE_INT64
} mluOpDataType_t;
typedef enum { MLUOP_LAYOUT_ARRAY } mluOpTensorLayout_t;
typedef struct Handle *mluOpHandle_t;
typedef struct Descriptor *mluOpTensorDescriptor_t;

const char *mluOpGetErrorString(mluOpStatus_t status);
mluOpStatus_t mluOpCreate(mluOpHandle_t *handle);
mluOpStatus_t mluOpSetQueue(mluOpHandle_t handle, cnrtQueue_t queue);
mluOpStatus_t mluOpCreateTensorDescriptor(mluOpTensorDescriptor_t *made);
mluOpStatus_t mluOpSetTensorDescriptor_v2(mluOpTensorDescriptor_t tensor, mluOpTensorLayout_t layout,
                                          mluOpDataType_t dtype, int rank, const int64_t *dims);
mluOpStatus_t mluOpDestroyTensorDescriptor(mluOpTensorDescriptor_t tensor);

mluOpStatus_t mluOpGetMutualInformationForwardWorkspaceSize(
    mluOpHandle_t, mluOpTensorDescriptor_t px, mluOpTensorDescriptor_t py,
    mluOpTensorDescriptor_t boundary, mluOpTensorDescriptor_t p, mluOpTensorDescriptor_t ans,
    size_t *bytes);
mluOpStatus_t mluOpMutualInformationForward(
    mluOpHandle_t, mluOpTensorDescriptor_t, const void *px, mluOpTensorDescriptor_t, const void *py,
    mluOpTensorDescriptor_t, const void *boundary, mluOpTensorDescriptor_t, void *p, void *workspace,
    size_t bytes, mluOpTensorDescriptor_t, void *ans);
