/* The checks that a call must pass before anything is written. */
#ifndef MI_GUARDS_H
#define MI_GUARDS_H

#include <inttypes.h>

#include "opcase.h"

#define TRY(expression)                         \
  do {                                          \
    OpcaseStatus status_ = (expression);        \
    if (status_ != OPCASE_OK) return status_;   \
  } while (0)

/* ANS is ans in the forward pass and ans_grad in the backward pass. IN_PLACE is the output that
 * shares a buffer with p or with ans_grad. */
enum { PX, PY, BOUNDARY, P, ANS, PX_GRAD, PY_GRAD, IN_PLACE, TENSOR_COUNT };

typedef struct {
  int backward;
  const OpcaseTensor *tensors[TENSOR_COUNT];
  /* Set by `check`. */
  int64_t B, S, T;
  int modified;
} Problem;

/* Corners included. */
typedef struct {
  int64_t s0, t0, s1, t1;
} Box;

static Box box_of(const Problem *problem, int64_t b) {
  const OpcaseTensor *boundary = problem->tensors[BOUNDARY];
  if (!boundary) return (Box){0, 0, problem->S, problem->T};
  int64_t row[4];
  for (int i = 0; i < 4; i++) {
    int64_t at = b * boundary->strides[0] + i * boundary->strides[1];
    row[i] = boundary->dtype.bits == 64 ? ((const int64_t *)boundary->data)[at]
                                        : ((const int32_t *)boundary->data)[at];
  }
  return (Box){row[0], row[1], row[2], row[3]};
}

static int is_inverted(Box box) { return box.s0 > box.s1 || box.t0 > box.t1; }

/* The tensor that an in-place output must be like; any other stands for itself. */
static int role_of(const Problem *problem, int index) {
  return index != IN_PLACE ? index : problem->backward ? ANS : P;
}

static const char *name_of(const Problem *problem, int index) {
  static const char *const names[] = {"px", "py", "opt_boundary", "p", "ans", "px_grad", "py_grad"};
  int role = role_of(problem, index);
  return role == ANS && problem->backward ? "ans_grad" : names[role];
}

typedef struct {
  char text[96];
} Text;

static Text dtype_text(const OpcaseTensor *tensor) {
  static const char *const kinds[] = {"int", "uint", "float", "", "bfloat", "complex"};
  int code = tensor->dtype.code;
  Text name;
  if (code == OPCASE_BOOL) return (Text){"bool"};
  snprintf(name.text, sizeof name.text, "%s%d", code < OPCASE_BOOL ? kinds[code] : "float",
           tensor->dtype.bits);
  return name;
}

static Text list_text(const int64_t *values, int count) {
  Text list;
  int used = 0;
  for (int i = 0; i < count; i++)
    used += snprintf(list.text + used, sizeof list.text - used, "%s%" PRId64 "%s", i ? ", " : "[",
                     values[i], i == count - 1 ? "]" : "");
  return list;
}

static OpcaseStatus check_presence(OpcaseCall *call, const Problem *problem, int index) {
  int needed = index == PX_GRAD || index == PY_GRAD ? problem->backward : index != BOUNDARY;
  const OpcaseTensor *tensor = problem->tensors[index];
  if (tensor ? !tensor->data && opcase_size(tensor) : needed)
    return opcase_fail(call, OPCASE_BAD_PARAM, "%s is missing", name_of(problem, index));
  return OPCASE_OK;
}

static OpcaseStatus check_rank(OpcaseCall *call, const Problem *problem, int index) {
  int role = role_of(problem, index), wanted = role == ANS ? 1 : role == BOUNDARY ? 2 : 3;
  const OpcaseTensor *tensor = problem->tensors[index];
  if (!tensor || tensor->ndim == wanted) return OPCASE_OK;
  return opcase_fail(call, OPCASE_BAD_PARAM, "%s must be rank %d but is rank %d",
                     name_of(problem, index), wanted, tensor->ndim);
}

static OpcaseStatus check_dtype(OpcaseCall *call, const Problem *problem, int index) {
  const OpcaseTensor *tensor = problem->tensors[index], *px = problem->tensors[PX];
  if (!tensor) return OPCASE_OK;
  int code = index == BOUNDARY ? OPCASE_INT : OPCASE_FLOAT;
  Text wanted = index == BOUNDARY ? (Text){"int64 or int32"} : (Text){"float32 or float64"};
  if (opcase_has_dtype(tensor, code, 32) || opcase_has_dtype(tensor, code, 64)) {
    if (index == BOUNDARY || tensor->dtype.bits == px->dtype.bits) return OPCASE_OK;
    wanted = dtype_text(px);
  }
  return opcase_fail(call, OPCASE_NOT_SUPPORTED, "%s has dtype %s but must be %s",
                     name_of(problem, index), dtype_text(tensor).text, wanted.text);
}

static OpcaseStatus check_shape(OpcaseCall *call, const Problem *problem, int index) {
  const int64_t B = problem->B, S = problem->S, T = problem->T, width = T + 1 - problem->modified;
  const int64_t shapes[][3] = {
      [PX] = {B, S, width},      [PY] = {B, S + 1, T},      [BOUNDARY] = {B, 4}, [ANS] = {B},
      [PX_GRAD] = {B, S, width}, [PY_GRAD] = {B, S + 1, T}, [P] = {B, S + 1, T + 1}};
  const int64_t *wanted = shapes[role_of(problem, index)];
  const OpcaseTensor *tensor = problem->tensors[index];
  if (!tensor || memcmp(tensor->shape, wanted, tensor->ndim * sizeof *wanted) == 0)
    return OPCASE_OK;
  return opcase_fail(call, OPCASE_BAD_PARAM, "%s has shape %s but must be %s",
                     name_of(problem, index), list_text(tensor->shape, tensor->ndim).text,
                     list_text(wanted, tensor->ndim).text);
}

static int is_within(int64_t value, int64_t limit) { return 0 <= value && value <= limit; }

static OpcaseStatus check_boundary(OpcaseCall *call, const Problem *problem) {
  const int64_t S = problem->S, T = problem->T;
  for (int64_t b = 0; problem->tensors[BOUNDARY] && b < problem->B; b++) {
    Box box = box_of(problem, b);
    if (is_within(box.s0, S) && is_within(box.s1, S) && is_within(box.t0, T) &&
        is_within(box.t1, T))
      continue;
    const int64_t row[] = {box.s0, box.t0, box.s1, box.t1};
    return opcase_fail(call, OPCASE_BAD_PARAM,
                       "opt_boundary[%" PRId64 "] is %s, out of range for S=%" PRId64
                       ", T=%" PRId64, b, list_text(row, 4).text, S, T);
  }
  return OPCASE_OK;
}

/* Refuses the call, or completes `problem`. */
static OpcaseStatus check(OpcaseCall *call, Problem *problem) {
  for (int i = 0; i < TENSOR_COUNT; i++) TRY(check_presence(call, problem, i));
  for (int i = 0; i < TENSOR_COUNT; i++) TRY(check_rank(call, problem, i));
  for (int i = 0; i < TENSOR_COUNT; i++) TRY(check_dtype(call, problem, i));
  const int64_t *px = problem->tensors[PX]->shape;
  problem->B = px[0];
  problem->S = px[1];
  problem->T = problem->tensors[PY]->shape[2];
  problem->modified = px[2] == problem->T;
  if (!problem->modified && px[2] != problem->T + 1)
    return opcase_fail(call, OPCASE_NOT_SUPPORTED,
                       "px has shape %s but its last size must be %" PRId64 " (regular) or %" PRId64
                       " (modified)", list_text(px, 3).text, problem->T + 1, problem->T);
  for (int i = 0; i < TENSOR_COUNT; i++) TRY(check_shape(call, problem, i));
  return check_boundary(call, problem);
}

#endif
