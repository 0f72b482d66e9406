/* Reads each pass's inputs and writes its outputs, with next to no arithmetic: the time that memory
 * alone takes. The tensors are dense float32, and each is cut to the length of the shortest. */
#include "opcase.h"

static int64_t shortest(const OpcaseCall *call) {
  int64_t px = opcase_size(call->inputs[0]), py = opcase_size(call->inputs[1]);
  return px < py ? px : py;
}

static OpcaseStatus forward(OpcaseCall *call) {
  const float *px = call->inputs[0]->data, *py = call->inputs[1]->data;
  float *p = call->outputs[0]->data;
  for (int64_t i = 0, count = shortest(call); i < count; i++) p[i] = px[i] + py[i];
  return OPCASE_OK;
}

static OpcaseStatus backward(OpcaseCall *call) {
  const float *px = call->inputs[0]->data, *py = call->inputs[1]->data, *p = call->inputs[3]->data;
  float *px_grad = call->outputs[1]->data, *py_grad = call->outputs[2]->data;
  for (int64_t i = 0, count = shortest(call); i < count; i++) {
    px_grad[i] = p[i] + px[i];
    py_grad[i] = p[i] + py[i];
  }
  return OPCASE_OK;
}

OPCASE_LIBRARY({"mutual_information_forward", "streaming", forward},
               {"mutual_information_backward", "streaming", backward})
