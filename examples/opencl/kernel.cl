// Mutual information forward. F is the type of the values, and I that of opt_boundary.

// A tensor is a buffer and a long4: the offset of its first element, and then its strides.
#define TENSOR(type, name) global type *name, long4 name##_at
#define AT(name, i, j, k) \
  name[name##_at.s0 + (i) * name##_at.s1 + (j) * name##_at.s2 + (k) * name##_at.s3]

F log_add(F a, F b) {
  if (a == b) return a + (F)M_LN2;  // two infinities have no difference
  return (a > b ? a : b) + log1p(exp(-fabs(a - b)));
}

// A work-group takes one lattice, and fills it one diagonal at a time.
kernel void forward(TENSOR(const F, px), TENSOR(const F, py), TENSOR(const I, boundary),
                    TENSOR(F, p), TENSOR(F, ans), long S, long T, long modified) {
  const long b = get_group_id(0), lane = get_local_id(0), lanes = get_local_size(0);
  long s0 = 0, t0 = 0, s1 = S, t1 = T;
  if (boundary) {
    s0 = AT(boundary, b, 0, 0), t0 = AT(boundary, b, 1, 0);
    s1 = AT(boundary, b, 2, 0), t1 = AT(boundary, b, 3, 0);
  }
  const bool is_inverted = s0 > s1 || t0 > t1;

  for (long diagonal = s0 + t0; !is_inverted && diagonal <= s1 + t1; diagonal++) {
    for (long s = max(s0, diagonal - t1) + lane; s <= min(s1, diagonal - t0); s += lanes) {
      const long t = diagonal - s, before = t - modified;
      F by_x = -INFINITY, by_y = -INFINITY;
      if (s > s0 && before >= t0) by_x = AT(p, b, s - 1, before) + AT(px, b, s - 1, before);
      if (t > t0) by_y = AT(p, b, s, t - 1) + AT(py, b, s, t - 1);
      AT(p, b, s, t) = diagonal == s0 + t0 ? 0 : log_add(by_x, by_y);
    }
    barrier(CLK_GLOBAL_MEM_FENCE);
  }
  if (lane == 0) AT(ans, b, 0, 0) = is_inverted ? 0 : AT(p, b, s1, t1);
}
