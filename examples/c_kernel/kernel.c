#include <math.h>

#include "opcase.h"

static OpcaseStatus scaled_norm(OpcaseCall *call) {
  const float *x = call->inputs[0]->data, *weight = call->inputs[1]->data;
  float *y = call->outputs[0]->data;
  const int64_t rows = call->inputs[0]->shape[0], cols = call->inputs[0]->shape[1];
  const float eps = opcase_param(call, "eps")->floats[0];
  for (int64_t row = 0; row < rows; row++, x += cols, y += cols) {
    float squares = 0;
    for (int64_t col = 0; col < cols; col++) squares += x[col] * x[col];
    const float scale = 1 / sqrtf(squares / cols + eps);
    for (int64_t col = 0; col < cols; col++) y[col] = x[col] * scale * weight[col];
  }
  return OPCASE_OK;
}

/* Without the flag OPCASE_STRIDES it gets dense tensors only. */
OPCASE_LIBRARY({"scaled_norm", "c", scaled_norm, .supports = "F == 'float32'"})
