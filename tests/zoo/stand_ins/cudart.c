/* The CUDA runtime's functions that opcase uses, held to the prototypes in NVIDIA's header.
 * A stream runs only when it is waited for, and the default stream at once. A host function stands
 * for a kernel: it takes 10 microseconds, 6 less with a warm cache, and 5 more for its launch
 * unless a pause has let the host get ahead. */
#include <cuda_runtime_api.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { CACHE_SIZE = 1 << 16, MOST = 64 };

typedef struct {
  cudaHostFn_t function;
  void *data;
  void *to;
  const void *from;
  size_t bytes;
  cudaEvent_t event;
} Work;

struct CUstream_st { unsigned flags; int length; Work queued[MOST]; };
struct CUevent_st { double microseconds; };

static struct CUstream_st stream;
static struct { char *start; size_t bytes; } blocks[MOST];
static double now;
static int is_cache_cold, is_host_ahead;

static int is_on_device(const void *pointer, size_t bytes) {
  for (int i = 0; i < MOST; i++)
    if (blocks[i].start == pointer && bytes <= blocks[i].bytes) return 1;
  return 0;
}

static void run(Work work) {
  if (work.event) work.event->microseconds = now;
  if (work.bytes) memcpy(work.to, work.from, work.bytes), now += 100;
  if (work.bytes >= CACHE_SIZE) is_cache_cold = 1;
  if ((void *)work.function == (void *)usleep) {
    now += (size_t)work.data;
    is_host_ahead = 1;
  } else if (work.function) {
    work.function(work.data);
    now += (is_cache_cold ? 10 : 4) + (is_host_ahead ? 0 : 5);
    is_cache_cold = is_host_ahead = 0;
  }
}

cudaError_t cudaDeviceSynchronize(void) {
  for (int i = 0; i < stream.length; i++) run(stream.queued[i]);
  stream.length = 0;
  return cudaSuccess;
}

static cudaError_t queue(cudaStream_t on, Work work) {
  if (on) {
    on->queued[on->length++] = work;
    return cudaSuccess;
  }
  if (stream.flags != cudaStreamNonBlocking) cudaDeviceSynchronize();
  run(work);
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) { return device ? cudaErrorInvalidDevice : cudaSuccess; }
cudaError_t cudaGetLastError(void) { return cudaSuccess; }
cudaError_t cudaStreamSynchronize(cudaStream_t on) { return cudaDeviceSynchronize(); }
cudaError_t cudaEventSynchronize(cudaEvent_t event) { return cudaDeviceSynchronize(); }

const char *cudaGetErrorString(cudaError_t error) {
  return error == cudaErrorInvalidDevice ? "invalid device ordinal" : "invalid argument";
}

cudaError_t cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr attribute, int device) {
  *value = CACHE_SIZE;
  return attribute == cudaDevAttrL2CacheSize ? cudaSuccess : cudaErrorInvalidValue;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t *made, unsigned flags) {
  stream.flags = flags;
  *made = &stream;
  return cudaSuccess;
}

cudaError_t cudaMalloc(void **memory, size_t bytes) {
  for (int i = 0; i < MOST; i++) {
    if (blocks[i].start) continue;
    *memory = blocks[i].start = malloc(blocks[i].bytes = bytes);
    return cudaSuccess;
  }
  return cudaErrorMemoryAllocation;
}

cudaError_t cudaFree(void *memory) {
  for (int i = 0; i < MOST; i++) {
    if (blocks[i].start != memory) continue;
    free(memory);
    blocks[i].start = NULL;
    return cudaSuccess;
  }
  return cudaErrorInvalidValue;
}

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t bytes, enum cudaMemcpyKind kind,
                            cudaStream_t on) {
  const int writes_device = kind == cudaMemcpyHostToDevice || kind == cudaMemcpyDeviceToDevice;
  const int reads_device = kind == cudaMemcpyDeviceToHost || kind == cudaMemcpyDeviceToDevice;
  if (is_on_device(to, bytes) != writes_device || is_on_device(from, bytes) != reads_device)
    return cudaErrorInvalidValue;
  return queue(on, (Work){.to = to, .from = from, .bytes = bytes});
}

cudaError_t cudaLaunchHostFunc(cudaStream_t on, cudaHostFn_t function, void *data) {
  return queue(on, (Work){function, data});
}

cudaError_t cudaEventCreate(cudaEvent_t *made) {
  *made = calloc(1, sizeof **made);
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t on) {
  return queue(on, (Work){.event = event});
}

cudaError_t cudaEventElapsedTime(float *milliseconds, cudaEvent_t start, cudaEvent_t end) {
  *milliseconds = (end->microseconds - start->microseconds) / 1e3;
  return cudaSuccess;
}
