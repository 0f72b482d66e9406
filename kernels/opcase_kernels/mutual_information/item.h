/* One batch item, cropped to its boundary, as the recursions see it. */
#ifndef MI_ITEM_H
#define MI_ITEM_H

#include <stddef.h>
#include <stdint.h>

#define UNROLL _Pragma("GCC unroll 16")

enum {
  CACHE_LINE = 64,
  MAX_LANES = 16,
  /* The forward pass advances this many rows together, to hide the latency of log(exp + exp). */
  STRIP_ROWS = 64,
  /* px, py and p. */
  FORWARD_PLANES = 3
};

/* A matrix whose origin is the box's first corner. Strides count elements. */
typedef struct {
  void *data;
  int64_t row_stride, column_stride;
} Plane;

typedef struct {
  int64_t rows, columns; /* lattice points in the box; both at least 1 */
  int modified;          /* 1 if a px edge also advances t */
  Plane px, py, p, px_grad, py_grad;
} Item;

/* The recursions for one dtype and instruction set. `scratch` starts on a cache line. */
typedef struct {
  /* Fills p, and returns its last element. */
  double (*forward)(const Item *item, void *scratch);
  /* Fills the gradients of the edges in the box, and returns that of its first corner. */
  double (*backward)(const Item *item, double ans_grad, void *scratch);
} Recursions;

/* Walks along the rows that will be needed next and asks the cache for them, so that memory works
 * while a sweep computes. The addresses are integers because they may lie outside the tensors. */
typedef struct {
  uintptr_t rows[FORWARD_PLANES], row_bytes[FORWARD_PLANES], offset;
} Lookahead;

static inline void look_at(Lookahead *ahead, int i, Plane plane, int64_t s, size_t element_bytes) {
  ahead->row_bytes[i] = plane.row_stride * element_bytes;
  ahead->rows[i] = (uintptr_t)plane.data + s * ahead->row_bytes[i];
}

/* Takes one step of `bytes` in each plane, whose rows are `width` bytes long. */
static inline __attribute__((always_inline)) void look_ahead(Lookahead *ahead, size_t bytes,
                                                             size_t width) {
  if (ahead->offset % CACHE_LINE == 0 || bytes == CACHE_LINE) {
    UNROLL for (int i = 0; i < FORWARD_PLANES; i++)
      __builtin_prefetch((void *)(ahead->rows[i] + ahead->offset), 0, 2);
  }
  ahead->offset += bytes;
  if (ahead->offset < width) return;
  ahead->offset = 0;
  UNROLL for (int i = 0; i < FORWARD_PLANES; i++) ahead->rows[i] += ahead->row_bytes[i];
}

static inline int64_t min64(int64_t a, int64_t b) { return a < b ? a : b; }

static inline int64_t round_up(int64_t value, int64_t step) {
  return (value + step - 1) / step * step;
}

/* The elements of scratch that the forward pass needs: two strips of skewed rows, and the row that
 * one strip hands to the next. The backward pass uses four of these lines. */
static inline int64_t scratch_elements(int64_t rows, int64_t columns) {
  int64_t lines = 2 * min64(round_up(rows, MAX_LANES), STRIP_ROWS) + 1;
  return lines * round_up(columns + MAX_LANES, MAX_LANES);
}

#endif
