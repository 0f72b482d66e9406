/* A simulated board with one instruction: mutual information forward. It takes requests on its
 * standard input, and answers on its standard output. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "protocol.h"

enum { MOST_BLOCKS = 256 };
static struct { char *bytes; int64_t size; } blocks[MOST_BLOCKS];
static int64_t cycles, has_faulted;

/* Each access takes a cycle, and one outside its block is a fault that the next WAIT reports. */
static void *at(Operand x, int64_t i, int64_t j, int64_t k) {
  static double nowhere;
  const int64_t index = i * x.strides[0] + j * x.strides[1] + k * x.strides[2];
  const int64_t offset = x.offset + index * (x.bits / 8);
  cycles++;
  if (x.block >= 0 && offset >= 0 && offset + x.bits / 8 <= blocks[x.block].size)
    return blocks[x.block].bytes + offset;
  has_faulted = 1;
  return &nowhere;
}

static int64_t load_index(Operand x, int64_t i, int64_t j) {
  return x.bits == 64 ? *(int64_t *)at(x, i, j, 0) : *(int32_t *)at(x, i, j, 0);
}

static double load(Operand x, int64_t i, int64_t j, int64_t k) {
  return x.bits == 64 ? *(double *)at(x, i, j, k) : *(float *)at(x, i, j, k);
}

static void store(Operand x, int64_t i, int64_t j, int64_t k, double value) {
  if (x.bits == 64) *(double *)at(x, i, j, k) = value;
  else *(float *)at(x, i, j, k) = value;
}

static double log_add(double a, double b) {
  return a == b ? a + log(2) : (a > b ? a : b) + log1p(exp(-fabs(a - b)));
}

static void forward(Launch l, int64_t b) {
  int64_t box[4] = {0, 0, l.S, l.T};
  for (int i = 0; i < 4 && l.boundary.block >= 0; i++) box[i] = load_index(l.boundary, b, i);
  const int64_t s0 = box[0], t0 = box[1], s1 = box[2], t1 = box[3];
  double sum = 0;
  for (int64_t s = s0; s <= s1; s++) {
    for (int64_t t = t0; t <= t1; t++) {
      const int64_t before = t - l.modified;
      double by_x = -INFINITY, by_y = -INFINITY;
      if (s > s0 && before >= t0) by_x = load(l.p, b, s - 1, before) + load(l.px, b, s - 1, before);
      if (t > t0) by_y = load(l.p, b, s, t - 1) + load(l.py, b, s, t - 1);
      sum = s == s0 && t == t0 ? 0 : log_add(by_x, by_y);
      store(l.p, b, s, t, sum);
    }
  }
  store(l.ans, b, 0, 0, sum);
}

static int64_t allocate(int64_t size) {
  for (int64_t block = 0; block < MOST_BLOCKS; block++) {
    if (blocks[block].bytes) continue;
    blocks[block].bytes = malloc(blocks[block].size = size);
    return blocks[block].bytes ? block : -1;
  }
  return -1;
}

int main(void) {
  Request request;
  Launch launch;
  while (fread(&request, sizeof request, 1, stdin)) {
    char **bytes = &blocks[request.block].bytes;
    int64_t reply = 0;
    switch (request.verb) {
      case ALLOCATE: reply = allocate(request.bytes); break;
      case RELEASE: free(*bytes), *bytes = NULL; break;
      case WRITE: reply = !fread(*bytes, request.bytes, 1, stdin); break;
      case READ: reply = !fwrite(*bytes, request.bytes, 1, stdout); break;
      case WAIT: reply = has_faulted, has_faulted = 0; break;
      case CYCLES: reply = cycles; break;
      case LAUNCH:
        if (!fread(&launch, sizeof launch, 1, stdin)) return 1;
        for (int64_t b = 0; b < launch.B; b++) forward(launch, b);
        continue;
    }
    fwrite(&reply, sizeof reply, 1, stdout);
    fflush(stdout);
  }
  return 0;
}
