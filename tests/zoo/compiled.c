/* mutual_information_forward in plain C, once sound and then with one bug for each backend. */
#include <math.h>

#include "opcase.h"

typedef enum {
  NONE,
  READS_PAST_END,
  READS_BEFORE_START,
  WRITES_PAST_END,
  SHORT_WORKSPACE,
  ZEROED_WORKSPACE,
  INT64_AS_INT32,
  NULL_BOUNDARY,
  ALIGNED_LOAD,
  DENSE_ROWS
} Bug;

typedef struct {
  int64_t s0, t0, s1, t1;
} Box;

typedef float Quad __attribute__((vector_size(16)));

static int64_t offset(const OpcaseTensor *tensor, int64_t b, int64_t s, int64_t t) {
  return b * tensor->strides[0] + s * tensor->strides[1] + t * tensor->strides[2];
}

/* Volatile, so that the compiler keeps a load whose value goes unused. */
static double get(const OpcaseTensor *tensor, int64_t at) {
  if (tensor->dtype.bits == 32) return ((const volatile float *)tensor->data)[at];
  return ((const volatile double *)tensor->data)[at];
}

static void set(const OpcaseTensor *tensor, int64_t at, double value) {
  if (tensor->dtype.bits == 32)
    ((float *)tensor->data)[at] = value;
  else
    ((double *)tensor->data)[at] = value;
}

static double px_at(const OpcaseTensor *px, int64_t b, int64_t s, int64_t t, Bug bug) {
  int64_t at = offset(px, b, s, t);
  if (bug == DENSE_ROWS) at = offset(px, b, s, 0) + t;
  /* An offset that is a multiple of four is aligned only if the tensor is. */
  if (bug == ALIGNED_LOAD && px->dtype.bits == 32 && at % 4 == 0 && t + 4 <= px->shape[2] &&
      px->strides[2] == 1) {
    Quad four = *(const volatile Quad *)((const float *)px->data + at);
    return four[0];
  }
  return get(px, at);
}

static Box box_of(const OpcaseTensor *boundary, int64_t b, int64_t S, int64_t T, Bug bug) {
  /* Volatile, or the compiler may assume what the bug assumes. */
  const OpcaseTensor *volatile given = boundary;
  if (bug == NULL_BOUNDARY ? !given->data : !given) return (Box){0, 0, S, T};
  int64_t row[4];
  for (int i = 0; i < 4; i++) {
    int64_t at = b * boundary->strides[0] + i * boundary->strides[1];
    int wide = boundary->dtype.bits == 64 && bug != INT64_AS_INT32;
    row[i] = wide ? ((const int64_t *)boundary->data)[at] : ((const int32_t *)boundary->data)[at];
  }
  return (Box){row[0], row[1], row[2], row[3]};
}

static double log_add(double a, double b) {
  return a == b ? a + log(2) : (a > b ? a : b) + log1p(exp(-fabs(a - b)));
}

/* The workspace holds one row of p in float64: the row above, until it is overwritten. */
static double sweep(OpcaseCall *call, int64_t b, Box box, Bug bug) {
  const OpcaseTensor *px = call->inputs[0], *py = call->inputs[1], *p = call->outputs[0];
  const int modified = px->shape[2] == py->shape[2];
  double *row = call->workspace;
  if (bug != ZEROED_WORKSPACE) row[box.t0] = 0;
  for (int64_t s = box.s0; s <= box.s1; s++) {
    double above_left = -INFINITY, next_py = 0;
    if (bug == READS_BEFORE_START && py->data) next_py = get(py, offset(py, b, s, box.t0 - 1));
    for (int64_t t = box.t0; t <= box.t1; t++) {
      double by_px = -INFINITY, by_py = t > box.t0 ? row[t - 1] + next_py : -INFINITY;
      if (s > box.s0 && t - modified >= box.t0)
        by_px = (modified ? above_left : row[t]) + px_at(px, b, s - 1, t - modified, bug);
      above_left = row[t];
      if (s > box.s0 || t > box.t0) row[t] = log_add(by_px, by_py);
      set(p, offset(p, b, s, t), row[t]);
      /* py is loaded one step ahead, and after the last step nothing uses it. */
      if (t < box.t1 || (bug == READS_PAST_END && py->data)) next_py = get(py, offset(py, b, s, t));
    }
  }
  return row[box.t1];
}

static OpcaseStatus forward(OpcaseCall *call, Bug bug) {
  const OpcaseTensor *p = call->outputs[0], *ans = call->outputs[1];
  const int64_t B = p->shape[0], S = p->shape[1] - 1, T = p->shape[2] - 1;
  for (int64_t b = 0; b < B; b++) {
    Box box = box_of(call->inputs[2], b, S, T, bug);
    if (box.s0 < 0 || box.s0 > S || box.s1 < 0 || box.s1 > S || box.t0 < 0 || box.t0 > T ||
        box.t1 < 0 || box.t1 > T)
      return opcase_fail(call, OPCASE_BAD_PARAM, "opt_boundary is out of range");
  }
  for (int64_t b = 0; ans->data && b < B + (bug == WRITES_PAST_END); b++)
    set(ans, b * ans->strides[0], 0);
  for (int64_t b = 0; b < B; b++) {
    Box box = box_of(call->inputs[2], b, S, T, bug);
    if (box.s0 <= box.s1 && box.t0 <= box.t1)
      set(ans, b * ans->strides[0], sweep(call, b, box, bug));
  }
  return OPCASE_OK;
}

static OpcaseStatus query(OpcaseCall *call, size_t *bytes, Bug bug) {
  const int64_t T = call->inputs[1]->shape[2];
  *bytes = (bug == SHORT_WORKSPACE ? T : T + 1) * sizeof(double);
  return OPCASE_OK;
}

#define BACKENDS(EACH)                               \
  EACH(sound_compiled, NONE)                         \
  EACH(c_reads_past_the_end, READS_PAST_END)         \
  EACH(c_reads_before_the_start, READS_BEFORE_START) \
  EACH(c_writes_past_the_end, WRITES_PAST_END)       \
  EACH(c_overruns_the_workspace, SHORT_WORKSPACE)    \
  EACH(c_needs_a_zeroed_workspace, ZEROED_WORKSPACE) \
  EACH(c_int64_as_int32, INT64_AS_INT32)             \
  EACH(c_needs_a_boundary, NULL_BOUNDARY)            \
  EACH(c_aligned_load, ALIGNED_LOAD)                 \
  EACH(c_ignores_a_stride, DENSE_ROWS)

#define FUNCTIONS(name, bug)                                                \
  static OpcaseStatus name(OpcaseCall *call) { return forward(call, bug); } \
  static OpcaseStatus query_##name(OpcaseCall *call, size_t *bytes) {       \
    return query(call, bytes, bug);                                         \
  }
#define ENTRY(name, bug) \
  {"mutual_information_forward", #name, name, NULL, OPCASE_STRIDES, query_##name},

BACKENDS(FUNCTIONS)
OPCASE_LIBRARY(BACKENDS(ENTRY))
