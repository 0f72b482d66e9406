/* Mutual information as a plain scalar loop with libm, beside a timer for it and for a library's
 * kernels. Dense float32 tensors, the regular variant and no boundary. */
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "opcase.h"

static float log_add(float x, float y) {
  float larger = x < y ? y : x, gap = x < y ? x - y : y - x;
  /* Below log(epsilon), the smaller term changes nothing. */
  return gap >= -15.9424f ? larger + log1pf(expf(gap)) : larger;
}

static void forward_item(int64_t S, int64_t T, const float *px, const float *py, float *p) {
  p[0] = 0;
  for (int64_t t = 1; t <= T; t++) p[t] = p[t - 1] + py[t - 1];
  for (int64_t s = 1; s <= S; s++) {
    const float *above = p + (s - 1) * (T + 1), *x = px + (s - 1) * (T + 1), *y = py + s * T;
    float *row = p + s * (T + 1), last = row[0] = above[0] + x[0];
    for (int64_t t = 1; t <= T; t++) row[t] = last = log_add(above[t] + x[t], last + y[t - 1]);
  }
}

/* As fast_rnnt's CPU loop, it takes one exponential a point: the two edges into a point share its
 * gradient, so the second has what the first leaves. That holds only for a p from the forward pass.
 * `p_grad` is scratch for the whole lattice. */
static void backward_item(int64_t S, int64_t T, const float *px, const float *p, float ans_grad,
                          float *px_grad, float *py_grad, float *p_grad) {
  const int64_t row = T + 1;
  memset(p_grad, 0, (S + 1) * row * sizeof(float));
  p_grad[S * row + T] = ans_grad;
  for (int64_t s = S; s > 0; s--) {
    for (int64_t t = T; t > 0; t--) {
      int64_t here = s * row + t, above = here - row;
      float share = expf(p[above] + px[above] - p[here]), gradient = p_grad[here];
      if (!(share < INFINITY)) share = 0;
      p_grad[above] = px_grad[above] = share * gradient;
      p_grad[here - 1] += py_grad[s * T + t - 1] = (1 - share) * gradient;
    }
    p_grad[(s - 1) * row] = px_grad[(s - 1) * row] = p_grad[s * row];
  }
  for (int64_t t = T; t > 0; t--) p_grad[t - 1] += py_grad[t - 1] = p_grad[t];
}

static float *item(const OpcaseTensor *tensor, int64_t b) {
  return (float *)tensor->data + b * tensor->strides[0];
}

static OpcaseStatus forward(OpcaseCall *call) {
  const OpcaseTensor *const *in = call->inputs;
  int64_t B = in[0]->shape[0], S = in[0]->shape[1], T = in[1]->shape[2];
  for (int64_t b = 0; b < B; b++) {
    forward_item(S, T, item(in[0], b), item(in[1], b), item(in[3], b));
    *item(call->outputs[1], b) = item(in[3], b)[S * (T + 1) + T];
  }
  return OPCASE_OK;
}

static OpcaseStatus backward(OpcaseCall *call) {
  const OpcaseTensor *const *in = call->inputs, *const *out = call->outputs;
  int64_t B = in[0]->shape[0], S = in[0]->shape[1], T = in[1]->shape[2];
  for (int64_t b = 0; b < B; b++)
    backward_item(S, T, item(in[0], b), item(in[3], b), *item(in[4], b), item(out[1], b),
                  item(out[2], b), call->workspace);
  return OPCASE_OK;
}

static OpcaseStatus one_lattice(OpcaseCall *call, size_t *bytes) {
  *bytes = call->inputs[3]->strides[0] * sizeof(float);
  return OPCASE_OK;
}

OPCASE_LIBRARY({"mutual_information_forward", "scalar", forward},
               {"mutual_information_backward", "scalar", backward, .query_workspace = one_lattice})

static double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec + 1e-9 * time.tv_nsec;
}

/* Calls a library's forward or backward kernel `repeats` times and stores each call's wall time.
 * `data` is px, py, p, ans, ans_grad, px_grad, py_grad. Returns an OpcaseStatus. */
int time_kernel(const OpcaseLibrary *library, int is_backward, int threads, int B, int S, int T,
                void *const *data, int repeats, double *seconds) {
  int64_t shapes[7][3] = {{B, S, T + 1}, {B, S + 1, T}, {B, S + 1, T + 1}, {B, 1, 1},
                          {B, 1, 1},     {B, S, T + 1}, {B, S + 1, T}};
  int64_t strides[7][3];
  OpcaseTensor t[7];
  for (int i = 0; i < 7; i++) {
    strides[i][0] = shapes[i][1] * shapes[i][2], strides[i][1] = shapes[i][2], strides[i][2] = 1;
    t[i] = (OpcaseTensor){data[i], {OPCASE_CPU, 0}, i == 3 || i == 4 ? 1 : 3,
                          {OPCASE_FLOAT, 32, 1}, shapes[i], strides[i], 0};
  }
  const OpcaseTensor *inputs[] = {&t[0], &t[1], NULL, &t[2], &t[4]};
  const OpcaseTensor *outputs[2][3] = {{&t[2], &t[3]}, {&t[4], &t[5], &t[6]}};
  OpcaseCall call = {sizeof call, 4 + is_backward, 2 + is_backward, .threads = threads,
                     .inputs = inputs, .outputs = outputs[is_backward]};
  const OpcaseKernel *kernel = &library->kernels[is_backward];
  OpcaseStatus status = OPCASE_OK;
  if (kernel->query_workspace) status = kernel->query_workspace(&call, &call.workspace_size);
  call.workspace = malloc(call.workspace_size + 1);
  for (int i = 0; i < repeats && status == OPCASE_OK; i++) {
    double start = now();
    status = kernel->run(&call);
    seconds[i] = now() - start;
  }
  free(call.workspace);
  return status;
}
