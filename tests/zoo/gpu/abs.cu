// abs of float32 on a GPU, once sound and then with one bug for each backend.
#include <cuda_runtime.h>

#include "opcase.h"

enum Bug {
  NONE,
  NO_TAIL_CHECK,
  GRID_ROUNDED_DOWN,
  WRITES_ITS_INPUT,
  WILD_POINTER,
  WIDE_LOAD,
  TRAPS,
  STALLS,
  BLOCK_TOO_LARGE,
  DEFAULT_STREAM,
  NO_BARRIER,
  ZEROED_WORKSPACE,
  REFUSES_LATE,
};

constexpr int BLOCK = 128;

__global__ void absolute(float *x, float *y, const float *zero, int64_t size, Bug bug) {
  __shared__ float tile[BLOCK];
  const int64_t at = blockIdx.x * int64_t{BLOCK} + threadIdx.x;
  const int64_t mirrored = blockIdx.x * int64_t{BLOCK} + BLOCK - 1 - threadIdx.x;
  if (bug == TRAPS) __trap();
  // Half a minute rather than for ever, so that a GPU is freed even if nobody kills the process.
  for (int i = 0; bug == STALLS && i < 30000; i++) __nanosleep(1000000);
  if (bug == WILD_POINTER) y += int64_t{1} << 40;
  if (bug == WIDE_LOAD && at == 0 && size >= 4) {
    const float4 four = __ldg(reinterpret_cast<const float4 *>(x));
    y[0] = four.x + four.y + four.z + four.w;  // overwritten below
  }

  // Each thread loads what another one stores, and the first warp is slow to do it.
  if (threadIdx.x < 32) __nanosleep(20000);
  tile[BLOCK - 1 - threadIdx.x] = mirrored < size ? x[mirrored] : 0;
  if (bug != NO_BARRIER) __syncthreads();
  if (at >= size && bug != NO_TAIL_CHECK) return;
  y[at] = fabsf(tile[threadIdx.x]) + *zero;
  if (bug == WRITES_ITS_INPUT) x[at] = y[at];
}

static OpcaseStatus launch(OpcaseCall *call, Bug bug) {
  const int64_t size = opcase_size(call->inputs[0]);
  const auto stream = static_cast<cudaStream_t>(bug == DEFAULT_STREAM ? nullptr : call->stream);
  const int64_t blocks = (size + (bug == GRID_ROUNDED_DOWN ? 0 : BLOCK - 1)) / BLOCK;
  if (bug != ZEROED_WORKSPACE) cudaMemsetAsync(call->workspace, 0, sizeof(float), stream);
  if (blocks)
    absolute<<<blocks, bug == BLOCK_TOO_LARGE ? 4096 : BLOCK, 0, stream>>>(
        static_cast<float *>(call->inputs[0]->data), static_cast<float *>(call->outputs[0]->data),
        static_cast<const float *>(call->workspace), size, bug);
  const cudaError_t error = cudaGetLastError();
  if (error != cudaSuccess) return opcase_fail(call, OPCASE_ERROR, "%s", cudaGetErrorString(error));
  return bug == REFUSES_LATE ? opcase_fail(call, OPCASE_BAD_PARAM, "too late") : OPCASE_OK;
}

static OpcaseStatus one_float(OpcaseCall *, size_t *bytes) {
  *bytes = sizeof(float);
  return OPCASE_OK;
}

template <Bug bug>
static OpcaseStatus with(OpcaseCall *call) {
  return launch(call, bug);
}

#define ENTRY(name, bug) {"abs", name, with<bug>, "F == 'float32'", OPCASE_ON_CUDA, one_float}

OPCASE_LIBRARY(ENTRY("sound", NONE), ENTRY("no_tail_check", NO_TAIL_CHECK),
               ENTRY("grid_rounded_down", GRID_ROUNDED_DOWN),
               ENTRY("writes_its_input", WRITES_ITS_INPUT), ENTRY("wild_pointer", WILD_POINTER),
               ENTRY("wide_load", WIDE_LOAD), ENTRY("traps", TRAPS), ENTRY("stalls", STALLS),
               ENTRY("block_too_large", BLOCK_TOO_LARGE), ENTRY("default_stream", DEFAULT_STREAM),
               ENTRY("no_barrier", NO_BARRIER), ENTRY("zeroed_workspace", ZEROED_WORKSPACE),
               ENTRY("refuses_late", REFUSES_LATE))
