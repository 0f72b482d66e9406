/* float32 products that stay fast when they are subnormal.
 *
 * Gradients fade through the subnormal range away from the likely paths, and on Intel processors
 * each such multiplication takes over a hundred cycles. Flushing them to zero would change the
 * results. A product in float64 is exact, so rounding it gives the same bits, and conversions
 * have no such penalty.
 */
#ifndef MI_X86_H
#define MI_X86_H

#include <immintrin.h>

#define AVX2 __attribute__((target("avx2,fma")))
#define AVX512 __attribute__((target("avx512f,avx512dq,fma")))

/* A gradient under this, and not 0, takes the way through float64. */
#define FADING 0x1p-110f

static inline AVX2 __m256 avx2_times(__m256 weight, __m256 gradient) {
  __m256 size = _mm256_andnot_ps(_mm256_set1_ps(-0.0f), gradient);
  if (!_mm256_movemask_ps((__m256)((size > 0) & (size < FADING)))) return weight * gradient;
#define HALF(i)                                                       \
  _mm256_cvtpd_ps(_mm256_cvtps_pd(_mm256_extractf128_ps(weight, i)) * \
                  _mm256_cvtps_pd(_mm256_extractf128_ps(gradient, i)))
  return _mm256_set_m128(HALF(1), HALF(0));
#undef HALF
}

static inline AVX512 __m512 avx512_times(__m512 weight, __m512 gradient) {
  __m512 size = _mm512_abs_ps(gradient);
  __mmask16 positive = _mm512_cmp_ps_mask(size, _mm512_setzero_ps(), _CMP_GT_OQ);
  if (!_mm512_mask_cmp_ps_mask(positive, size, _mm512_set1_ps(FADING), _CMP_LT_OQ))
    return weight * gradient;
#define HALF(i)                                                        \
  _mm512_cvtpd_ps(_mm512_cvtps_pd(_mm512_extractf32x8_ps(weight, i)) * \
                  _mm512_cvtps_pd(_mm512_extractf32x8_ps(gradient, i)))
  return _mm512_insertf32x8(_mm512_castps256_ps512(HALF(0)), HALF(1), 1);
#undef HALF
}

#endif
