/* abs of an int8 matrix, with and without a row offset that is cut to 31 bits. */
#include <opcase.h>

static OpcaseStatus by_rows(OpcaseCall *call, int64_t offset_mask) {
  const OpcaseTensor *x = call->inputs[0];
  int64_t rows = x->shape[0], cols = x->shape[1];
  for (int64_t row = 0; row < rows; row++) {
    const int8_t *from = (const int8_t *)x->data + (row * cols & offset_mask);
    int8_t *to = (int8_t *)call->outputs[0]->data + row * cols;
    for (int64_t i = 0; i < cols; i++) to[i] = from[i] < 0 ? -from[i] : from[i];
  }
  return OPCASE_OK;
}

static OpcaseStatus wide(OpcaseCall *call) { return by_rows(call, INT64_MAX); }
static OpcaseStatus narrow(OpcaseCall *call) { return by_rows(call, INT32_MAX); }

OPCASE_LIBRARY({"abs", "wide_offset", wide, "F == 'int8' and len(dims) == 2"},
               {"abs", "narrow_offset", narrow, "F == 'int8' and len(dims) == 2"})
