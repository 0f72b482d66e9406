/* The forward recursion. A template: see instance.h.
 *
 * A point depends on its neighbours in the same row and the adjacent one, so each lane takes a
 * row and runs one column behind the lane before it: a vector is a piece of an anti-diagonal.
 * (In the modified variant both neighbours lie in the adjacent column, and no lane lags.)
 *
 * A strip of rows is first staged in scratch lines, each offset by its lane's lag and padded with
 * edges that no path can take. Transposing a tile of those lines then gives one vector a step,
 * and the inner loops meet no stride, no border and no end of a buffer.
 */

FUNCTION void copy(real *to, int64_t to_stride, const real *from, int64_t from_stride,
                   int64_t count) {
  if (count > 0 && to_stride == 1 && from_stride == 1)
    memcpy(to, from, count * sizeof(real));
  else
    for (int64_t i = 0; i < count; i++) to[i * to_stride] = from[i * from_stride];
}

/* Fills a line, but for `count` elements from `start`. */
FUNCTION void pad(real *line, int64_t length, int64_t start, int64_t count, real value) {
  fill(line, start, value);
  fill(line + start + count, length - start - count, value);
}

/* The forward pass over staged lines: `down` and `across` hold the edges into each point, and
 * `above` the row of p over the strip. p replaces `down`.
 *
 * The strip's groups of LANES rows advance together, each `lag` tiles behind the one over it. */
FUNCTION void sweep_forward(real *down, const real *across, const real *above, int64_t length,
                            int groups, int lag, Lookahead ahead) {
  enum { GROUPS = STRIP_ROWS / LANES };
  vec x[GROUPS][LANES], y[GROUPS][LANES], best[GROUPS], ratio[GROUPS];
  /* p[g + 1] is the latest step of group g, and p[0] comes from `above`. */
  vec p[GROUPS + 1];
  for (int g = 0; g <= groups; g++) p[g] = splat(-INFINITY);
  int64_t tiles = length / LANES;
  for (int64_t time = 0; time < tiles + (groups - 1) * lag; time++) {
    int first = time < tiles ? 0 : time - tiles + 1;
    int end = lag ? min64(groups, time + 1) : groups;
    for (int g = first; g < end; g++) {
      int64_t at = (g * length + time - g * lag) * LANES;
      transpose((real *)x[g], LANES, down + at, length);
      transpose((real *)y[g], LANES, across + at, length);
    }
    for (int step = 0; step < LANES; step++) {
      if (first == 0) p[0] = splat(above[time * LANES + step]);
      /* Two short loops, because the processor overlaps more groups than it would in one. */
      for (int g = first; g < end; g++) {
        vec by_px = shift_in(p[g], p[g + 1]) + x[g][step], by_py = p[g + 1] + y[g][step];
        best[g] = larger_or_nan(by_px, by_py);
        ratio[g] = exp_of_gap(by_px, by_py);
        look_ahead(&ahead, VECTOR_BYTES, length * sizeof(real));
      }
      for (int g = first; g < end; g++) x[g][step] = p[g + 1] = best[g] + log_one_plus(ratio[g]);
    }
    for (int g = first; g < end; g++)
      transpose(down + (g * length + time - g * lag) * LANES, length, (real *)x[g], LANES);
  }
}

FUNCTION double forward_pass(const Item *item, void *scratch) {
  const int64_t columns = item->columns, modified = item->modified, lag = !modified;
  const int64_t length = round_up(columns + lag * (LANES - 1), LANES);
  const int64_t height = min64(round_up(item->rows, LANES), STRIP_ROWS);
  real *above = scratch, *down = above + length, *across = down + height * length;
  const real *last_row = NULL;
  /* The first corner is entered from above, by an edge of weight 0 from a point with p = 0. */
  fill(above, length, -INFINITY);
  above[0] = 0;
  for (int64_t top = 0; top < item->rows; top += height) {
    int rows = min64(item->rows - top, height), groups = round_up(rows, LANES) / LANES;
    for (int i = 0; i < groups * LANES; i++) {
      int64_t s = top + i, start = i % LANES * lag;
      int64_t px_count = i < rows && s > 0 ? columns - modified : 0;
      int64_t py_count = i < rows ? columns - 1 : 0;
      real *px = down + i * length, *py = across + i * length;
      pad(px, length, start + modified, px_count, -INFINITY);
      pad(py, length, start + 1, py_count, -INFINITY);
      if (px_count)
        copy(px + start + modified, 1, row_of(item->px, s - 1), item->px.column_stride, px_count);
      if (py_count) copy(py + start + 1, 1, row_of(item->py, s), item->py.column_stride, py_count);
    }
    if (top == 0) down[0] = 0;
    /* The next strip's edges, and the place for this one's results. */
    Lookahead ahead = {0};
    look_at(&ahead, 0, item->px, top + rows - 1, sizeof(real));
    look_at(&ahead, 1, item->py, top + rows, sizeof(real));
    look_at(&ahead, 2, item->p, top, sizeof(real));
    sweep_forward(down, across, above, length, groups, lag, ahead);
    for (int i = 0; i < rows; i++) {
      last_row = down + i * length + i % LANES * lag;
      copy(row_of(item->p, top + i), item->p.column_stride, last_row, 1, columns);
    }
    above[0] = -INFINITY;
    copy(above + modified, 1, last_row, 1, columns - modified);
  }
  return last_row[columns - 1];
}
