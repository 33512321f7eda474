// Vectors of 32-bit words that each hold two bfloat16, the earlier one in the low half.
#pragma once

#include "core/simd.h"
#include "core/simd_int.h"

namespace {

// These widen and round without moving a number out of its lane, so they need no shuffle.
INLINE Vec low_halves(Vec words) { return (Vec)((Bits)words << 16); }
INLINE Vec high_halves(Vec words) { return (Vec)((Bits)words & 0xffff0000); }

// A NaN must have zeros in its low half, as one does that comes from a bfloat16 or from an invalid operation.
INLINE Vec join_halves(Vec low, Vec high) {
  const auto nearest_even = [&](Bits bits)
                                __attribute__((always_inline)) { return bits + 0x7fff + (bits >> 16 & 1); };
  return (Vec)(nearest_even((Bits)low) >> 16 | (nearest_even((Bits)high) & 0xffff0000));
}

#ifdef HAS_BFLOAT16_DOTS
// The processor's own bfloat16 instructions take subnormal numbers for zero.
struct BFloat16Pairs : Float32 {};

INLINE Vec multiply_add(BFloat16Pairs, Vec sums, Vec a, Vec b) {
  return _mm512_dpbf16_ps(sums, (__m512bh)a, (__m512bh)b);
}

// Rounds the lanes of `first`, followed by those of `second`.
INLINE Vec round_to_pairs(Vec first, Vec second) { return (Vec)_mm512_cvtne2ps_pbh(second, first); }

// Loads elements [at, at + 2 * LANES) of an array that ends at `end`; those past the end read as zero.
INLINE Vec load_pairs(const char* array, Index at, Index end) {
  const Index count = std::min<Index>(end - at, 2 * LANES);
  return (Vec)_mm512_maskz_loadu_epi16((uint64_t{1} << count) - 1, array + 2 * at);
}

// Pairs the element `first + lane` with the element `second + lane`, counting through `a` and then `b`.
INLINE Vec zip_pairs(Vec a, Vec b, uint32_t first, uint32_t second) {
  const Bits sources = (lane_numbers() + first) | (lane_numbers() + second) << 16;
  return (Vec)_mm512_permutex2var_epi16((__m512i)a, (__m512i)sources, (__m512i)b);
}

// Computes e^x to 3e-6, which is enough for a result that is rounded to bfloat16. Like `exp`, it is 0 below
// -80, and NaN stays NaN.
INLINE Vec coarse_exp(Vec x) {
  const Vec power = x * 1.44269504f, rest = _mm512_reduce_ps(power, _MM_FROUND_FLOOR | _MM_FROUND_NO_EXC);
  Vec series = splat(0.0134268051f);
  UNROLL for (float term : {0.0522422802f, 0.241280296f, 0.693044833f, 1.0f}) series = series * rest + term;
  return _mm512_maskz_scalef_ps(_mm512_cmp_ps_mask(x, splat(-80.0f), _CMP_NLT_UQ), series, power);
}
#endif

}  // namespace
