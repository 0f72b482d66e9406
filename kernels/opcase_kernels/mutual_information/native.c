/* The `native` backend: mutual information through opcase's C ABI.
 *
 * The widest vectors that the processor has are chosen at run time. -DMI_MAX_VECTOR_BYTES=32 stops
 * at AVX2, and =16 leaves only the portable code. -DMI_BACKEND='"name"' renames the backend.
 */
#include <stdatomic.h>

#include "guards.h"
#include "item.h"
#include "opcase.h"
#include "team.h"

#ifndef MI_BACKEND
#define MI_BACKEND "native"
#endif

#ifndef __x86_64__
#undef MI_MAX_VECTOR_BYTES
#define MI_MAX_VECTOR_BYTES 16
#elif !defined(MI_MAX_VECTOR_BYTES)
#define MI_MAX_VECTOR_BYTES 64
#endif

#if MI_MAX_VECTOR_BYTES > 16
#include <immintrin.h>
#endif

#define VECTOR_BYTES 16
#define REAL_BITS 32
#include "instance.h"
#define REAL_BITS 64
#include "instance.h"
#undef VECTOR_BYTES

#if MI_MAX_VECTOR_BYTES >= 32
#define VECTOR_BYTES 32
#define REAL_BITS 32
#include "instance.h"
#define REAL_BITS 64
#include "instance.h"
#undef VECTOR_BYTES
#endif

#if MI_MAX_VECTOR_BYTES >= 64
#define VECTOR_BYTES 64
#define REAL_BITS 32
#include "instance.h"
#define REAL_BITS 64
#include "instance.h"
#undef VECTOR_BYTES
#endif

static const Recursions *best_recursions(int single) {
#if MI_MAX_VECTOR_BYTES >= 64
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq"))
    return single ? &recursions_32_64 : &recursions_64_64;
#endif
#if MI_MAX_VECTOR_BYTES >= 32
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
    return single ? &recursions_32_32 : &recursions_64_32;
#endif
  return single ? &recursions_32_16 : &recursions_64_16;
}

/* Enough to even out a ragged batch. */
enum { TURNS_PER_THREAD = 4 };

/* One call, shared by the threads that take its batch items in turn. */
typedef struct {
  Problem problem;
  const Recursions *recursions;
  int overwrite_ans_grad, threads;
  char *scratch;
  size_t scratch_bytes; /* for each thread */
  _Atomic int64_t next_thread, next_item;
} Job;

static int64_t element_bytes(const OpcaseTensor *tensor) { return tensor->dtype.bits / 8; }

static void *element(const OpcaseTensor *tensor, int64_t offset) {
  return (char *)tensor->data + offset * element_bytes(tensor);
}

static double get(const OpcaseTensor *vector, int64_t b) {
  void *at = element(vector, b * vector->strides[0]);
  return vector->dtype.bits == 32 ? *(float *)at : *(double *)at;
}

static void set(const OpcaseTensor *vector, int64_t b, double value) {
  void *at = element(vector, b * vector->strides[0]);
  if (vector->dtype.bits == 32)
    *(float *)at = value;
  else
    *(double *)at = value;
}

static Plane plane_at(const OpcaseTensor *tensor, int64_t b, int64_t s, int64_t t) {
  if (!tensor || !tensor->data) return (Plane){0};
  const int64_t *strides = tensor->strides;
  return (Plane){element(tensor, b * strides[0] + s * strides[1] + t * strides[2]), strides[1],
                 strides[2]};
}

static void clear(const OpcaseTensor *tensor, int64_t b, int64_t s, int64_t from, int64_t to) {
  int64_t run = tensor->strides[2] == 1 ? to - from : 1;
  for (int64_t t = from; t < to; t += run)
    memset(plane_at(tensor, b, s, t).data, 0, run * element_bytes(tensor));
}

/* Zeroes item b of a gradient, but for `rows` by `columns` edges from the box's first corner. */
static void clear_around(const OpcaseTensor *gradient, int64_t b, Box box, int64_t rows,
                         int64_t columns) {
  if (rows == gradient->shape[1] && columns == gradient->shape[2]) return;
  for (int64_t s = 0; s < gradient->shape[1]; s++) {
    int in_box = box.s0 <= s && s < box.s0 + rows;
    if (in_box) clear(gradient, b, s, 0, box.t0);
    clear(gradient, b, s, in_box ? box.t0 + columns : 0, gradient->shape[2]);
  }
}

static void run_item(const Job *job, int64_t b, void *scratch) {
  const Problem *problem = &job->problem;
  const OpcaseTensor *const *tensors = problem->tensors;
  const Box box = box_of(problem, b);
  /* An inverted box holds no point: its ans and gradients are 0, and the rest stays as it is. */
  const int empty = is_inverted(box);
  const Item item = {
      .rows = empty ? 0 : box.s1 - box.s0 + 1,
      .columns = empty ? 0 : box.t1 - box.t0 + 1,
      .modified = problem->modified,
      .px = plane_at(tensors[PX], b, box.s0, box.t0),
      .py = plane_at(tensors[PY], b, box.s0, box.t0),
      .p = plane_at(tensors[problem->backward ? P : IN_PLACE], b, box.s0, box.t0),
      .px_grad = plane_at(tensors[PX_GRAD], b, box.s0, box.t0),
      .py_grad = plane_at(tensors[PY_GRAD], b, box.s0, box.t0),
  };
  if (!problem->backward) {
    set(tensors[ANS], b, empty ? 0 : job->recursions->forward(&item, scratch));
    return;
  }
  clear_around(tensors[PX_GRAD], b, box, item.rows - 1, item.columns - item.modified);
  clear_around(tensors[PY_GRAD], b, box, item.rows, item.columns - 1);
  if (empty) return;
  double corner = job->recursions->backward(&item, get(tensors[ANS], b), scratch);
  if (job->overwrite_ans_grad) set(tensors[IN_PLACE], b, corner);
}

/* A thread takes several neighbouring items, in the direction in which the pass moves through the
 * rows, so that what it prefetches at the end of one is the start of its next. */
static void run_items(void *shared) {
  Job *job = shared;
  char *scratch = job->scratch + job->next_thread++ * job->scratch_bytes;
  const int64_t B = job->problem.B, turn = 1 + (B - 1) / (TURNS_PER_THREAD * job->threads);
  for (int64_t first; (first = atomic_fetch_add(&job->next_item, turn)) < B;)
    for (int64_t i = first; i < min64(first + turn, B); i++)
      run_item(job, job->problem.backward ? B - 1 - i : i, scratch);
}

/* Refuses the call, or sets all of `job` but its scratch. */
static OpcaseStatus plan(OpcaseCall *call, int backward, Job *job) {
  if (call->input_count != 4 + backward || call->output_count != 2 + backward)
    return opcase_fail(call, OPCASE_BAD_PARAM, "the op has %d inputs and %d outputs",
                       4 + backward, 2 + backward);
  const OpcaseTensor *const *in = call->inputs, *const *out = call->outputs;
  Problem *problem = &job->problem;
  *problem = backward ? (Problem){1, .tensors = {in[0], in[1], in[2], in[3], in[4], out[1], out[2]}}
                      : (Problem){0, .tensors = {in[0], in[1], in[2], in[3], out[1]}};
  problem->tensors[IN_PLACE] = out[0];
  TRY(check(call, problem));
  const OpcaseParam *overwrite = opcase_param(call, "overwrite_ans_grad");
  job->overwrite_ans_grad = overwrite && overwrite->count && overwrite->ints[0];
  job->recursions = best_recursions(in[0]->dtype.bits == 32);
  job->threads = min64(call->threads > 1 ? call->threads : 1, problem->B);
  job->scratch_bytes = scratch_elements(problem->S + 1, problem->T + 1) * element_bytes(in[0]);
  return OPCASE_OK;
}

/* The workspace may start anywhere, so it has room to be aligned. */
static size_t workspace_bytes(const Job *job) {
  return job->threads ? job->threads * job->scratch_bytes + CACHE_LINE - 1 : 0;
}

static OpcaseStatus query(OpcaseCall *call, int backward, size_t *bytes) {
  Job job = {0};
  TRY(plan(call, backward, &job));
  *bytes = workspace_bytes(&job);
  return OPCASE_OK;
}

static OpcaseStatus run(OpcaseCall *call, int backward) {
  Job job = {0};
  TRY(plan(call, backward, &job));
  if (job.problem.B == 0) return OPCASE_OK;
  size_t given = call->workspace ? call->workspace_size : 0;
  if (given < workspace_bytes(&job))
    return opcase_fail(call, OPCASE_BAD_PARAM, "the workspace has %zu bytes but needs %zu", given,
                       workspace_bytes(&job));
  job.scratch = (char *)call->workspace + -(uintptr_t)call->workspace % CACHE_LINE;
  run_team(job.threads, run_items, &job);
  return OPCASE_OK;
}

static OpcaseStatus forward(OpcaseCall *call) { return run(call, 0); }
static OpcaseStatus backward(OpcaseCall *call) { return run(call, 1); }
static OpcaseStatus query_forward(OpcaseCall *call, size_t *size) { return query(call, 0, size); }
static OpcaseStatus query_backward(OpcaseCall *call, size_t *size) { return query(call, 1, size); }

enum { FLAGS = OPCASE_STRIDES | OPCASE_GUARDS | OPCASE_DETERMINISTIC };

OPCASE_LIBRARY({"mutual_information_forward", MI_BACKEND, forward, .flags = FLAGS,
                .query_workspace = query_forward},
               {"mutual_information_backward", MI_BACKEND, backward, .flags = FLAGS,
                .query_workspace = query_backward})
