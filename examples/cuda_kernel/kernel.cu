#include <cuda_runtime.h>

#include "opcase.h"

constexpr int WARP = 32;

// One warp takes one row.
__global__ void normalise(const float *x, const float *weight, float *y, int64_t cols, float eps) {
  x += blockIdx.x * cols;
  y += blockIdx.x * cols;
  float squares = 0;
  for (int64_t col = threadIdx.x; col < cols; col += WARP) squares += x[col] * x[col];
  for (int gap = WARP / 2; gap; gap /= 2) squares += __shfl_xor_sync(0xffffffff, squares, gap);
  const float scale = rsqrtf(squares / cols + eps);
  for (int64_t col = threadIdx.x; col < cols; col += WARP) y[col] = x[col] * scale * weight[col];
}

static OpcaseStatus scaled_norm(OpcaseCall *call) {
  const OpcaseTensor *x = call->inputs[0], *weight = call->inputs[1], *y = call->outputs[0];
  if (x->shape[0] == 0) return OPCASE_OK;
  // The runner synchronises this stream after the call.
  normalise<<<x->shape[0], WARP, 0, static_cast<cudaStream_t>(call->stream)>>>(
      static_cast<const float *>(x->data), static_cast<const float *>(weight->data),
      static_cast<float *>(y->data), x->shape[1], opcase_param(call, "eps")->floats[0]);
  const cudaError_t error = cudaGetLastError();
  if (error != cudaSuccess) return opcase_fail(call, OPCASE_ERROR, "%s", cudaGetErrorString(error));
  return OPCASE_OK;
}

OPCASE_LIBRARY({"scaled_norm", "cuda", scaled_norm, "F == 'float32'", OPCASE_ON_CUDA})
