/* Defines recursions_<REAL_BITS>_<VECTOR_BYTES>, from vector.h, forward.h and backward.h. It is
 * included once for each pair of those two macros, and undefines REAL_BITS. */

#ifndef MI_INSTANCE_H
#define MI_INSTANCE_H

#include <math.h>
#include <string.h>

#include "item.h"

#define JOIN_(name, bits, bytes) name##_##bits##_##bytes
#define JOIN(name, bits, bytes) JOIN_(name, bits, bytes)
#define OWN(name) JOIN(name, REAL_BITS, VECTOR_BYTES)

#define LANES (VECTOR_BYTES * 8 / REAL_BITS)
#define FUNCTION static TARGET
#define INLINE static inline __attribute__((always_inline)) TARGET

/* SHUFFLE(a, b, PICK, n) has in lane i the element PICK(i, n) of a and b laid end to end. */
#ifdef __clang__
#define SHUFFLE(a, b, PICK, n) __builtin_shufflevector(a, b, EACH_LANE(PICK, n))
#else
#define SHUFFLE(a, b, PICK, n) __builtin_shuffle(a, b, (mask){EACH_LANE(PICK, n)})
#endif
#define SHIFTED(i, n) (LANES - 1 + (i))
#define MIDDLE(i, n) (((i) & -(n)) | (n))
#define ITSELF(i, n) (i)
#define EVEN_BLOCKS(i, n) ((i) & (n) ? LANES + (i) - (n) : (i))
#define ODD_BLOCKS(i, n) ((i) & (n) ? LANES + (i) : (i) + (n))
#define TWO(PICK, i, n) PICK(i, n), PICK(i + 1, n)
#define FOUR(PICK, i, n) TWO(PICK, i, n), TWO(PICK, i + 2, n)
#define EIGHT(PICK, i, n) FOUR(PICK, i, n), FOUR(PICK, i + 4, n)

#endif

#if VECTOR_BYTES == 64
#define TARGET __attribute__((target("avx512f,avx512dq,fma")))
#define X86(name) BY_DTYPE(_mm512_##name##_ps, _mm512_##name##_pd)
#define X86_COMPARE BY_DTYPE(_mm512_mask_cmp_ps_mask, _mm512_mask_cmp_pd_mask)
#elif VECTOR_BYTES == 32
#define TARGET __attribute__((target("avx2,fma")))
#define X86(name) BY_DTYPE(_mm256_##name##_ps, _mm256_##name##_pd)
#else
#define TARGET
#endif

#if LANES == 16
#define EACH_LANE(PICK, n) EIGHT(PICK, 0, n), EIGHT(PICK, 8, n)
#elif LANES == 8
#define EACH_LANE(PICK, n) EIGHT(PICK, 0, n)
#elif LANES == 4
#define EACH_LANE(PICK, n) FOUR(PICK, 0, n)
#else
#define EACH_LANE(PICK, n) TWO(PICK, 0, n)
#endif

#if REAL_BITS == 32
#define BY_DTYPE(single, twice) single
#else
#define BY_DTYPE(single, twice) twice
#endif

#define real BY_DTYPE(float, double)
#define integer BY_DTYPE(int32_t, int64_t)
#define natural BY_DTYPE(uint32_t, uint64_t)
#define FRACTION_BITS BY_DTYPE(23, 52)
#define EXPONENT_BIAS BY_DTYPE(127, 1023)
/* The high part is short enough for its product with any exponent to be exact. */
#define LOG_2_HIGH BY_DTYPE(0.693359375f, 0.6931471803691238)
#define LOG_2_LOW BY_DTYPE(-2.12194440e-4f, 1.9082149292705877e-10)
/* Between these, exp is finite and not 0. */
#define EXP_LOWEST BY_DTYPE(-103.972f, -745.133)
#define EXP_HIGHEST BY_DTYPE(88.7228317f, 709.782712893384)

/* Each instance has its own copy of these names. */
#define vec OWN(vec)
#define loose_vec OWN(loose_vec)
#define mask OWN(mask)
#define unsigned_vec OWN(unsigned_vec)
#define splat OWN(splat)
#define load OWN(load)
#define store OWN(store)
#define load_some OWN(load_some)
#define store_some OWN(store_some)
#define row_of OWN(row_of)
#define fill OWN(fill)
#define keep OWN(keep)
#define any OWN(any)
#define larger OWN(larger)
#define larger_or_nan OWN(larger_or_nan)
#define by_halves OWN(by_halves)
#define shift_in OWN(shift_in)
#define transpose OWN(transpose)
#define polynomial OWN(polynomial)
#define power_of_two OWN(power_of_two)
#define Split OWN(Split)
#define split_exp OWN(split_exp)
#define exp_of_gap OWN(exp_of_gap)
#define log_one_plus OWN(log_one_plus)
#define finite_exp OWN(finite_exp)
#define copy OWN(copy)
#define pad OWN(pad)
#define sweep_forward OWN(sweep_forward)
#define forward_pass OWN(forward_pass)
#define Line OWN(Line)
#define Row OWN(Row)
#define Sweep OWN(Sweep)
#define line_of OWN(line_of)
#define read_line OWN(read_line)
#define write_line OWN(write_line)
#define prefetch_above OWN(prefetch_above)
#define edge_weight OWN(edge_weight)
#define weigh OWN(weigh)
#define scan OWN(scan)
#define chain OWN(chain)
#define unscaled OWN(unscaled)
#define emit OWN(emit)
#define emit_zeros OWN(emit_zeros)
#define solve OWN(solve)
#define backward_row OWN(backward_row)
#define sweep_backward OWN(sweep_backward)
#define backward_pass OWN(backward_pass)

#include "vector.h"
#include "forward.h"
#include "backward.h"

static const Recursions OWN(recursions) = {forward_pass, backward_pass};

#undef TARGET
#undef X86
#undef X86_COMPARE
#undef EACH_LANE
#undef BY_DTYPE
#undef REAL_BITS
