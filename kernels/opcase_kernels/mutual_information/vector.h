/* Vector arithmetic in the extensions that GCC and Clang share. A template: see instance.h. */

typedef real vec __attribute__((vector_size(VECTOR_BYTES)));
typedef real loose_vec __attribute__((vector_size(VECTOR_BYTES), aligned(1), may_alias));
typedef integer mask __attribute__((vector_size(VECTOR_BYTES)));
typedef natural unsigned_vec __attribute__((vector_size(VECTOR_BYTES)));

INLINE vec splat(real value) { return value - (vec){0}; }

INLINE vec load(const real *from) { return *(const loose_vec *)from; }

INLINE void store(real *to, vec value) { *(loose_vec *)to = value; }

/* Zero in the lanes where `wanted` is false. */
INLINE vec keep(mask wanted, vec value) { return (vec)(wanted & (mask)value); }

/* a > b ? a : b, so b if either is NaN. */
INLINE vec larger(vec a, vec b) {
#ifdef X86_MAX
  return X86_MAX(a, b);
#else
  mask first = a > b;
  return (vec)((first & (mask)a) | (~first & (mask)b));
#endif
}

/* NaN if either is, since all bits set make a NaN. */
INLINE vec larger_or_nan(vec a, vec b) { return (vec)((mask)larger(a, b) | (a != a)); }

/* weight * gradient, where the result is often subnormal. */
INLINE vec times(vec weight, vec gradient) {
#if defined(X86_TIMES) && REAL_BITS == 32
  return X86_TIMES(weight, gradient);
#else
  return weight * gradient;
#endif
}

/* Moves `lanes` up by one, with the last lane of `before` entering at lane 0. */
INLINE vec shift_in(vec before, vec lanes) { return SHUFFLE(before, lanes, SHIFTED, 0); }

/* Transposes a square tile, by swapping ever smaller off-diagonal blocks. */
FUNCTION void transpose(real *to, int64_t to_pitch, const real *from, int64_t from_pitch) {
  vec tile[LANES];
  UNROLL for (int i = 0; i < LANES; i++) tile[i] = load(from + i * from_pitch);
#define SWAP_BLOCKS(size)                                           \
  UNROLL for (int i = 0; i + size < LANES; i++) if (!(i & size)) {  \
    vec upper = tile[i], lower = tile[i + size];                    \
    tile[i] = SHUFFLE(upper, lower, EVEN_BLOCKS, size % LANES);     \
    tile[i + size] = SHUFFLE(upper, lower, ODD_BLOCKS, size % LANES); \
  }
  SWAP_BLOCKS(8) SWAP_BLOCKS(4) SWAP_BLOCKS(2) SWAP_BLOCKS(1)
#undef SWAP_BLOCKS
  UNROLL for (int i = 0; i < LANES; i++) store(to + i * to_pitch, tile[i]);
}

INLINE vec polynomial(vec x, const real *terms, int count) {
  vec sum = splat(terms[count - 1]);
  UNROLL for (int i = count - 2; i >= 0; i--) sum = sum * x + terms[i];
  return sum;
}

/* 2^n for a normal result, and 0 for n = -EXPONENT_BIAS. */
INLINE vec power_of_two(mask n) {
  return (vec)((unsigned_vec)(n + EXPONENT_BIAS) << FRACTION_BITS);
}

/* Returns m and sets n such that exp(x) = m * 2^n. */
INLINE vec split_exp(vec x, mask *n) {
  /* A Chebyshev fit of (exp(r) - 1) / r for |r| <= log(2) / 2. */
  static const real terms[] = {
#if REAL_BITS == 32
      1, 0.5, 0.166665053, 0.041666465, 0.00836914849, 0.0013933641
#else
      1, 0.50000000000000056, 0.16666666666666671, 0.041666666666573143, 8.3333333333261409e-3,
      1.3888888932488598e-3, 1.9841269874800492e-4, 2.4801504346997687e-5, 2.7557255425746434e-6,
      2.7626357241447223e-7, 2.5105206373957011e-8
#endif
  };
  /* Adding this rounds to an integer, which lands in the fraction's low bits. */
  const vec rounder = splat(1.5 * ((integer)1 << FRACTION_BITS));
  vec shifted = x * (real)1.4426950408889634 + rounder, rounded = shifted - rounder;
  *n = (mask)shifted - (mask)rounder;
  vec r = x - rounded * LOG_2_HIGH - rounded * LOG_2_LOW;
  return polynomial(r, terms, sizeof terms / sizeof *terms) * r + 1;
}

/* exp(-|a - b|), or 0 where that is NaN or too small to be normal. */
INLINE vec exp_of_gap(vec a, vec b) {
  vec gap = (vec)((mask)(a - b) | (mask)splat(-0.0));
  mask n;
  vec m = split_exp(larger(gap, splat(-EXPONENT_BIAS * 0.6931471805599453)), &n);
  return m * power_of_two(n);
}

/* log(1 + x) for 0 <= x <= 1, as 2 atanh(z) with z = x / (2 + x). */
INLINE vec log_one_plus(vec x) {
  /* A Chebyshev fit of 2 atanh(z) / z in z^2, for z <= 1 / 3. */
  static const real terms[] = {
#if REAL_BITS == 32
      2, 0.666663216, 0.400245952, 0.279651577, 0.281577784
#else
      2, 0.6666666666666615, 0.40000000000185747, 0.28571428545454115, 0.22222224080747673,
      0.18181740832504805, 0.15386614042304008, 0.13300374032674624, 0.12110168728069218,
      0.083245065118608206, 0.17044163562781398
#endif
  };
  vec z = x / (x + 2);
  return z * polynomial(z * z, terms, sizeof terms / sizeof *terms);
}

/* exp(x), or 0 where x or the result is not finite. */
INLINE vec finite_exp(vec x) {
  mask in_range = (x >= EXP_LOWEST) & (x <= EXP_HIGHEST), n;
  vec m = split_exp(keep(in_range, x), &n);
  /* Two factors reach the subnormal results and the largest ones, which one cannot. */
  mask half = n >> 1;
  return keep(in_range, m * power_of_two(half) * power_of_two(n - half));
}
