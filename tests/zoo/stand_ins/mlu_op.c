/* A runtime of MLU-OPS' shape. The host cannot follow its pointers, and its queue runs only when
 * it is waited for. With SHORT_WORKSPACE set, the op asks for less than it uses. */
#include "mlu_op.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#define ON_DEVICE ((uintptr_t)1 << 62)

typedef struct {
  const float *px, *py;
  const int64_t *boundary;
  float *p, *sums, *ans;
  int64_t B, S, T;
} Task;

struct Queue { Task task; };
struct Handle { cnrtQueue_t queue; };
struct Descriptor { mluOpDataType_t dtype; int64_t dims[8]; };

/* Takes a device's pointer to the host's, and back. */
static void *across(const void *pointer) {
  return pointer ? (void *)((uintptr_t)pointer ^ ON_DEVICE) : NULL;
}

static void run(Task k) {
  const int64_t S = k.S, T = k.T, whole[] = {0, 0, S, T};
  for (int64_t b = 0; b < k.B; b++) {
    const int64_t *box = k.boundary ? k.boundary + 4 * b : whole;
    const float *px = k.px + b * S * (T + 1), *py = k.py + b * (S + 1) * T;
    float *p = k.p + b * (S + 1) * (T + 1);
    k.sums[b] = 0;
    for (int64_t s = box[0]; s <= box[2]; s++) {
      for (int64_t t = box[1], at = s * (T + 1) + t; t <= box[3]; t++, at++) {
        const double x = s > box[0] ? p[at - T - 1] + px[at - T - 1] : -INFINITY;
        const double y = t > box[1] ? p[at - 1] + py[s * T + t - 1] : -INFINITY;
        const double sum = x == y ? x + log(2) : fmax(x, y) + log1p(exp(-fabs(x - y)));
        k.sums[b] = p[at] = s == box[0] && t == box[1] ? 0 : sum;
      }
    }
    k.ans[b] = k.sums[b];
  }
}

cnrtRet_t cnrtSetDevice(int device) { return device ? cnrtErrorNoDevice : cnrtSuccess; }

cnrtRet_t cnrtQueueCreate(cnrtQueue_t *queue) {
  *queue = calloc(1, sizeof **queue);
  return cnrtSuccess;
}

cnrtRet_t cnrtQueueSync(cnrtQueue_t queue) {
  run(queue->task);
  queue->task.B = 0;
  return cnrtSuccess;
}

cnrtRet_t cnrtMalloc(void **memory, size_t bytes) {
  *memory = across(calloc(1, bytes));
  return *memory ? cnrtSuccess : cnrtErrorNoMem;
}

cnrtRet_t cnrtFree(void *memory) {
  free(across(memory));
  return cnrtSuccess;
}

cnrtRet_t cnrtMemcpy(void *to, void *from, size_t bytes, cnrtMemTransDir_t direction) {
  void **on_device = direction == cnrtMemcpyHostToDev ? &to : &from;
  if (!((uintptr_t)*on_device & ON_DEVICE)) return cnrtErrorArgsInvalid;
  *on_device = across(*on_device);
  memcpy(to, from, bytes);
  return cnrtSuccess;
}

const char *mluOpGetErrorString(mluOpStatus_t status) {
  return status == MLUOP_STATUS_NOT_SUPPORTED ? "MLUOP_STATUS_NOT_SUPPORTED" : "another status";
}

mluOpStatus_t mluOpCreate(mluOpHandle_t *handle) {
  *handle = calloc(1, sizeof **handle);
  return MLUOP_STATUS_SUCCESS;
}

mluOpStatus_t mluOpSetQueue(mluOpHandle_t handle, cnrtQueue_t queue) {
  handle->queue = queue;
  return MLUOP_STATUS_SUCCESS;
}

mluOpStatus_t mluOpCreateTensorDescriptor(mluOpTensorDescriptor_t *made) {
  *made = calloc(1, sizeof **made);
  return MLUOP_STATUS_SUCCESS;
}

mluOpStatus_t mluOpSetTensorDescriptor_v2(mluOpTensorDescriptor_t tensor, mluOpTensorLayout_t layout,
                                          mluOpDataType_t dtype, int rank, const int64_t *dims) {
  tensor->dtype = dtype;
  memcpy(tensor->dims, dims, rank * sizeof *dims);
  return MLUOP_STATUS_SUCCESS;
}

mluOpStatus_t mluOpDestroyTensorDescriptor(mluOpTensorDescriptor_t tensor) {
  if (!tensor) abort();
  free(tensor);
  return MLUOP_STATUS_SUCCESS;
}

mluOpStatus_t mluOpGetMutualInformationForwardWorkspaceSize(
    mluOpHandle_t handle, mluOpTensorDescriptor_t px, mluOpTensorDescriptor_t py,
    mluOpTensorDescriptor_t boundary, mluOpTensorDescriptor_t p, mluOpTensorDescriptor_t ans,
    size_t *bytes) {
  *bytes = sizeof(float) * (px->dims[0] - !!getenv("SHORT_WORKSPACE"));
  return MLUOP_STATUS_SUCCESS;
}

mluOpStatus_t mluOpMutualInformationForward(
    mluOpHandle_t handle, mluOpTensorDescriptor_t px_is, const void *px,
    mluOpTensorDescriptor_t py_is, const void *py, mluOpTensorDescriptor_t boundary_is,
    const void *boundary, mluOpTensorDescriptor_t p_is, void *p, void *workspace, size_t bytes,
    mluOpTensorDescriptor_t ans_is, void *ans) {
  const int64_t B = px_is->dims[0], S = px_is->dims[1], T = py_is->dims[2];
  if (!handle || !handle->queue) return MLUOP_STATUS_NOT_INITIALIZED;
  if (px_is->dtype != MLUOP_DTYPE_FLOAT || px_is->dims[2] != T + 1) return MLUOP_STATUS_NOT_SUPPORTED;
  if (boundary_is && boundary_is->dtype != MLUOP_DTYPE_INT64) return MLUOP_STATUS_NOT_SUPPORTED;
  if (ans_is->dims[0] != B) return MLUOP_STATUS_BAD_PARAM;
  handle->queue->task = (Task){across(px), across(py), across(boundary), across(p),
                               across(workspace), across(ans), B, S, T};
  return MLUOP_STATUS_SUCCESS;
}
