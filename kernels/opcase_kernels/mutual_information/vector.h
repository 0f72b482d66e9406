/* Vector arithmetic in the extensions that GCC and Clang share, and in x86's own instructions where
 * the compilers would not find those. A template: see instance.h. */

typedef real vec __attribute__((vector_size(VECTOR_BYTES)));
typedef real loose_vec __attribute__((vector_size(VECTOR_BYTES), aligned(1), may_alias));
typedef integer mask __attribute__((vector_size(VECTOR_BYTES)));
typedef natural unsigned_vec __attribute__((vector_size(VECTOR_BYTES)));

INLINE vec splat(real value) { return value - (vec){0}; }

INLINE vec load(const real *from) { return *(const loose_vec *)from; }

INLINE void store(real *to, vec value) { *(loose_vec *)to = value; }

/* Reads the first `count` lanes, from 1 to all, and gives the rest the value `other`. */
INLINE vec load_some(const real *from, int64_t stride, int count, real other) {
#if VECTOR_BYTES == 64
  if (stride == 1) return X86(mask_loadu)(splat(other), (1 << count) - 1, from);
#endif
  vec lanes = splat(other);
  for (int i = 0; i < count; i++) lanes[i] = from[i * stride];
  return lanes;
}

INLINE void store_some(real *to, int64_t stride, int count, vec lanes) {
#if VECTOR_BYTES == 64
  if (stride == 1) {
    X86(mask_storeu)(to, (1 << count) - 1, lanes);
    return;
  }
#endif
  for (int i = 0; i < count; i++) to[i * stride] = lanes[i];
}

INLINE real *row_of(Plane plane, int64_t s) { return (real *)plane.data + s * plane.row_stride; }

FUNCTION void fill(real *to, int64_t count, real value) {
  for (int64_t i = 0; i < count; i++) to[i] = value;
}

/* Whether any bit is set. */
INLINE int any(mask bits) {
#if VECTOR_BYTES == 64
  return _mm512_test_epi32_mask((__m512i)bits, (__m512i)bits) != 0;
#elif VECTOR_BYTES == 32
  return !_mm256_testz_si256((__m256i)bits, (__m256i)bits);
#else
  uint64_t halves[2];
  memcpy(halves, &bits, sizeof halves);
  return (halves[0] | halves[1]) != 0;
#endif
}

/* Zero in the lanes where `wanted` is false. */
INLINE vec keep(mask wanted, vec value) { return (vec)(wanted & (mask)value); }

/* a > b ? a : b, so b if either is NaN. */
INLINE vec larger(vec a, vec b) {
#ifdef X86
  return X86(max)(a, b);
#else
  mask first = a > b;
  return (vec)((first & (mask)a) | (~first & (mask)b));
#endif
}

/* NaN if either is, since all bits set make a NaN. */
INLINE vec larger_or_nan(vec a, vec b) { return (vec)((mask)larger(a, b) | (a != a)); }

/* In each block of 2 * half lanes, the first half of `first` and the second half of `second`. */
INLINE vec by_halves(vec first, vec second, int half) {
#if VECTOR_BYTES == 64
  /* The quotient is 0x5555, 0x3333, 0x0f0f or 0x00ff. */
  return X86(mask_mov)(second, 0xffff / ((1 << half) + 1), first);
#else
  mask is_first = ((mask){EACH_LANE(ITSELF, 0)} & half) == 0;
  return (vec)((is_first & (mask)first) | (~is_first & (mask)second));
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

/* exp(x) = m * 2^n, with n both as an integer and as a real. */
typedef struct {
  vec m, real_n;
  mask n;
} Split;

INLINE Split split_exp(vec x) {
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
  vec r = x - rounded * LOG_2_HIGH - rounded * LOG_2_LOW;
  vec m = polynomial(r, terms, sizeof terms / sizeof *terms) * r + 1;
  return (Split){m, rounded, (mask)shifted - (mask)rounder};
}

/* exp(-|a - b|), or 0 where that is NaN or too small to be normal. */
INLINE vec exp_of_gap(vec a, vec b) {
  vec gap = (vec)((mask)(a - b) | (mask)splat(-0.0));
  Split split = split_exp(larger(gap, splat(-EXPONENT_BIAS * 0.6931471805599453)));
  return split.m * power_of_two(split.n);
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
#if VECTOR_BYTES == 64
  __mmask16 in_range = X86_COMPARE(-1, x, splat(EXP_LOWEST), _CMP_GE_OQ);
  in_range = X86_COMPARE(in_range, x, splat(EXP_HIGHEST), _CMP_LE_OQ);
  Split split = split_exp(x);
  return X86(maskz_scalef)(in_range, split.m, split.real_n);
#else
  mask in_range = (x >= EXP_LOWEST) & (x <= EXP_HIGHEST);
  Split split = split_exp(keep(in_range, x));
  /* Two factors reach the subnormal results and the largest ones, which one cannot. */
  mask half = split.n >> 1;
  return keep(in_range, split.m * power_of_two(half) * power_of_two(split.n - half));
#endif
}
