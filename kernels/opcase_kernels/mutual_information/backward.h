/* The backward recursion. A template: see instance.h.
 *
 * Rows are taken from the last to the first. Within one, the gradient of p obeys
 * grad[t] = down[t] + across[t] * grad[t + 1], where `down` is the gradient of the px edge and
 * `across` the weight of the py edge. A row takes three short loops, since a processor overlaps the
 * turns of those better than the turns of one long loop: `weigh`, `scan` and `emit`.
 *
 * Each weight has its own exponential. Taking one as 1 minus the other would lose the small ones,
 * and would be wrong for a p that is not the forward pass's.
 *
 * Gradients fade away from the likely paths, through the subnormal numbers to 0.
 * - Weights are finite, so where the gradients have reached 0 the inputs need not be read.
 * - A subnormal product is slow, by over a hundred cycles on Intel processors. So the gradients
 *   are held scaled up by a power of two, and become subnormal only as they are written.
 */

/* One row of a plane. */
typedef struct {
  real *data;
  int64_t stride, count, row_bytes;
} Line;

typedef struct {
  Line p, p_below, p_right, px, py, px_grad, py_grad;
  /* A vector that starts before this column lies whole and dense in every line. */
  int64_t whole;
  int is_last;
} Row;

typedef struct {
  /* Scratch lines of `length` elements, which is a whole number of vectors. `below` has the
   * gradient at the head of each px edge, and `grad` has one more element. */
  real *below, *down, *across, *grad;
  int64_t length, modified;
  /* Outside these columns, `below` is 0. */
  int64_t begin, end;
  /* As scaled: the least normal number, and a gradient that is too small to round to anything. */
  real least_normal, negligible;
  /* Subtracting this from a gradient's bits undoes the scaling, and gives it ans_grad's sign. */
  natural offset;
} Sweep;

INLINE Line line_of(Plane plane, int64_t s, int64_t t, int64_t count) {
  real *data = count > 0 ? row_of(plane, s) + t * plane.column_stride : NULL;
  return (Line){data, plane.column_stride, count, plane.row_stride * sizeof(real)};
}

/* The lanes past the line's end get the value `other`. */
INLINE vec read_line(Line line, int64_t t, int is_whole, real other) {
  if (is_whole) return load(line.data + t);
  if (t >= line.count) return splat(other);
  return load_some(line.data + t * line.stride, line.stride, min64(line.count - t, LANES), other);
}

INLINE void write_line(Line line, int64_t t, int is_whole, vec value) {
  if (is_whole)
    store(line.data + t, value);
  else if (t < line.count)
    store_some(line.data + t * line.stride, line.stride, min64(line.count - t, LANES), value);
}

/* Two rows ahead of the sweep. The address is an integer because it may lie outside the tensor. */
INLINE void prefetch_above(Line line, int64_t t) {
  __builtin_prefetch((void *)((uintptr_t)line.data + t * sizeof(real) - 2 * line.row_bytes));
}

/* The share of the paths into a point that come by one edge. */
INLINE vec edge_weight(vec from, vec edge, vec to) {
  const vec lowest = splat(-1e30);
  return finite_exp(larger(lowest, from) + edge - larger(lowest, to));
}

/* Fills one vector of `down` and of `across`. */
INLINE void weigh(const Sweep *sweep, const Row *row, int64_t t, int is_whole) {
  vec p = read_line(row->p, t, is_whole, 0);
  vec px = read_line(row->px, t, is_whole, -INFINITY);
  vec py = read_line(row->py, t, is_whole, -INFINITY);
  vec down = edge_weight(p, px, read_line(row->p_below, t, is_whole, 0));
  vec across = edge_weight(p, py, read_line(row->p_right, t, is_whole, 0));
  /* The last corner is left downwards, by an edge of weight 1 to a point with ans_grad. */
  if (!is_whole && row->is_last) down = splat(1);
  store(sweep->down + t, down * load(sweep->below + t));
  store(sweep->across + t, across);
  prefetch_above(row->p, t);
  prefetch_above(row->px, t);
  prefetch_above(row->py, t);
}

/* Fills `grad` from the element at `end`, a vector at a time. Each step joins blocks of lanes in
 * pairs, so that a lane has the sum, and the product of the weights, up to its block's end. */
INLINE void scan(const Sweep *sweep, const Row *row, int64_t begin, int64_t end) {
  vec carry = splat(sweep->grad[end]);
  for (int64_t t = end - LANES; t >= begin; t -= LANES) {
    vec sum = load(sweep->down + t), weight = load(sweep->across + t);
#define JOIN_HALVES(half)                                                                     \
  if (half < LANES) {                                                                         \
    sum = by_halves(sum + weight * SHUFFLE(sum, sum, MIDDLE, half % LANES), sum, half);       \
    weight = by_halves(weight * SHUFFLE(weight, weight, MIDDLE, half % LANES), weight, half); \
  }
    JOIN_HALVES(1) JOIN_HALVES(2) JOIN_HALVES(4) JOIN_HALVES(8)
#undef JOIN_HALVES
    vec grad = sum + weight * carry;
    store(sweep->grad + t, grad);
    carry = splat(grad[0]);
    prefetch_above(row->px_grad, t);
    prefetch_above(row->py_grad, t);
  }
}

/* The same a column at a time, for where a product of weights overflows or underflows. */
INLINE void chain(const Sweep *sweep, int64_t begin, int64_t end) {
  for (int64_t t = end - 1; t >= begin; t--)
    sweep->grad[t] = sweep->down[t] + sweep->across[t] * sweep->grad[t + 1];
}

/* The gradient that a scaled magnitude stands for, with no multiplication. If it is normal, only
 * its exponent changes. If not, adding the least normal number rounds it to a subnormal one's
 * places, and the sum's bits are right but for the leading 1. The right bits are the larger. */
INLINE vec unscaled(const Sweep *sweep, vec value) {
  const natural leading_one = (natural)1 << FRACTION_BITS;
  vec subnormal = (vec)((unsigned_vec)(value + sweep->least_normal) - leading_one);
  return (vec)((unsigned_vec)larger(subnormal, value) - sweep->offset);
}

/* Writes one vector of each edge's gradient, and of `below` for the next row. Returns bits in the
 * lanes where `grad` is not the sum of its edges' gradients, to within a few last places. */
INLINE mask emit(const Sweep *sweep, const Row *row, int64_t t, int is_whole) {
  enum { LAST_PLACES = 8 };
  vec down = load(sweep->down + t), across = load(sweep->across + t) * load(sweep->grad + t + 1);
  vec below = load(sweep->grad + t + sweep->modified);
  vec sum = down + sweep->least_normal + across, grad = load(sweep->grad + t) + sweep->least_normal;
  write_line(row->px_grad, t, is_whole, unscaled(sweep, down));
  write_line(row->py_grad, t, is_whole, unscaled(sweep, across));
  store(sweep->below + t, keep(~(below <= sweep->negligible), below));
  return (mask)((unsigned_vec)sum - (unsigned_vec)grad + LAST_PLACES) & -(2 * LAST_PLACES);
}

INLINE void emit_zeros(const Row *row, int64_t begin, int64_t end) {
  for (int64_t t = end - LANES; t >= begin; t -= LANES) {
    write_line(row->px_grad, t, t < row->whole, splat(0));
    write_line(row->py_grad, t, t < row->whole, splat(0));
    prefetch_above(row->px_grad, t);
    prefetch_above(row->py_grad, t);
  }
}

/* Computes some columns of a row, given grad[end]. */
INLINE void solve(const Sweep *sweep, const Row *row, int64_t begin, int64_t end) {
  const int64_t whole = row->whole < begin ? begin : min64(row->whole, end);
  for (int64_t t = end - LANES; t >= whole; t -= LANES) weigh(sweep, row, t, 0);
  for (int64_t t = whole - LANES; t >= begin; t -= LANES) weigh(sweep, row, t, 1);
  scan(sweep, row, begin, end);
  mask wrong = {0};
  for (int64_t t = end - LANES; t >= whole; t -= LANES) wrong |= emit(sweep, row, t, 0);
  for (int64_t t = whole - LANES; t >= begin; t -= LANES) wrong |= emit(sweep, row, t, 1);
  if (__builtin_expect(!any(wrong), 1)) return;
  chain(sweep, begin, end);
  for (int64_t t = end - LANES; t >= begin; t -= LANES) emit(sweep, row, t, 0);
}

/* Returns the gradient in the row's first column. */
INLINE real backward_row(Sweep *sweep, const Row *row) {
  int64_t begin = sweep->begin, end = sweep->end;
  while (begin < end && !any((mask)load(sweep->below + end - LANES))) end -= LANES;
  while (begin < end && !any((mask)load(sweep->below + begin))) begin += LANES;
  sweep->end = end;
  emit_zeros(row, end, sweep->length);
  sweep->grad[end] = 0;
  /* The py edges may carry gradients further left than the row below has any. */
  for (;; end = begin, begin -= LANES) {
    solve(sweep, row, begin, end);
    if (begin == 0 || sweep->grad[begin] <= sweep->negligible) break;
  }
  sweep->begin = begin;
  emit_zeros(row, 0, begin);
  return begin == 0 ? sweep->grad[0] : 0;
}

/* The whole pass, on the gradients' magnitudes times 2^shift. If shift is not 0, it gives up at an
 * infinity or NaN, which always spreads to its row's first column. */
FUNCTION double sweep_backward(const Item *item, double ans_grad, int shift, real *scratch) {
  const int64_t columns = item->columns, modified = item->modified;
  const int64_t length = round_up(columns, LANES);
  const natural is_negative = ans_grad < 0;
  Sweep sweep = {
      scratch, scratch + length, scratch + 2 * length, scratch + 3 * length, length, modified,
      .begin = length - LANES,
      .end = length,
      .least_normal = ldexp(1, shift + 1 - EXPONENT_BIAS),
      .negligible = ldexp(1, shift - 2 - EXPONENT_BIAS - FRACTION_BITS),
      .offset = (natural)shift << FRACTION_BITS | is_negative << (REAL_BITS - 1),
  };
  fill(sweep.below, length, 0);
  sweep.below[columns - 1] = ldexp(fabs(ans_grad), shift);
  const int is_dense = item->p.column_stride == 1 && item->px.column_stride == 1 &&
                       item->py.column_stride == 1 && item->px_grad.column_stride == 1 &&
                       item->py_grad.column_stride == 1;
  real first = 0;
  for (int64_t s = item->rows - 1; s >= 0 && (!shift || isfinite(first)); s--) {
    const int is_last = s == item->rows - 1;
    const int64_t px_count = is_last ? 0 : columns - modified;
    const Row row = {
        .p = line_of(item->p, s, 0, columns),
        .p_below = line_of(item->p, s + 1, modified, px_count),
        .p_right = line_of(item->p, s, 1, columns - 1),
        .px = line_of(item->px, s, 0, px_count),
        .py = line_of(item->py, s, 0, columns - 1),
        .px_grad = line_of(item->px_grad, s, 0, px_count),
        .py_grad = line_of(item->py_grad, s, 0, columns - 1),
        .whole = is_dense && !is_last ? length - LANES : 0,
        .is_last = is_last,
    };
    first = backward_row(&sweep, &row);
  }
  return ldexp(is_negative ? -first : first, -shift);
}

FUNCTION double backward_pass(const Item *item, double ans_grad, void *scratch) {
  /* With the forward pass's p, no gradient is much over ans_grad. With another, this many doublings
   * fit before the pass must start again unscaled. */
  enum { HEADROOM = 27 };
  int exponent = 0;
  if (isfinite(ans_grad) && fabs(ans_grad) > 1) frexp(ans_grad, &exponent);
  const int shift = EXPONENT_BIAS - HEADROOM - exponent;
  if (shift > 0) {
    double corner = sweep_backward(item, ans_grad, shift, scratch);
    if (isfinite(corner)) return corner;
  }
  return sweep_backward(item, ans_grad, 0, scratch);
}
