// One row of inputs as integers, whose products with 4-bit codes take far fewer instructions than floats'.
//
// An input is a 22-bit multiple of its group's unit, which is nearly as fine as a float32 sum would keep it.
// It is cut into three signed bytes, its limbs. A span is the runs whose codes fill one vector. For each, the
// vectors lie in the order [limb][low half of a code's byte, high half].
#pragma once

#include "core/simd_int.h"

namespace {

constexpr int SPAN_RUNS = LANES / 4, LIMBS = 3, LIMB_BITS = 7;
constexpr Index SPAN = SPAN_RUNS * RUN, SPAN_FLOATS = 2 * LIMBS * LANES;

// A vector of scales must serve a span.
constexpr bool takes_limbs(Index group) { return LANES > 4 && (group % SPAN == 0 || SPAN % group == 0); }

// Writes the limbs of inputs [begin, end), and gives their unit.
inline float cut_into_limbs(const float* x, Index begin, Index end, float* limbs) {
  Vec peak{}, poison{};
  for (Index k = begin; k < end; k += LANES) {
    peak = larger(peak, larger(vec(x + k), -vec(x + k)));
    poison += vec(x + k) * 0.0f;  // NaN for an input that is not finite
  }
  // A power of two, with room for the largest input to round up.
  const Vec power = (Vec)((Bits)(peak * 1.001f) & 0x7f800000);
  const float unit = std::max(max_of(power) * 0x1p-20f, 0x1p-126f) + sum_of(poison), inverse = 1 / unit;
  for (Index k = begin; k < end; k += 2 * LANES) {
    char* to = reinterpret_cast<char*>(limbs + k / SPAN * SPAN_FLOATS) + k % SPAN / 2;
    const Vec halves[] = {shuffle<Pick::evens>(vec(x + k), vec(x + k + LANES)),
                          shuffle<Pick::odds>(vec(x + k), vec(x + k + LANES))};
    UNROLL for (int half = 0; half < 2; half++) {
      // Adding 1.5 * 2^23 rounds to an integer and leaves it in the low bits.
      Ints rest = (Ints)((Bits)(halves[half] * inverse + 0x1.8p23f) << 10) >> 10;
      UNROLL for (int limb = 0; limb < LIMBS; limb++) {
        const Ints digit = limb + 1 < LIMBS ? rest & ((1 << LIMB_BITS) - 1) : rest;
        write(to + (2 * limb + half) * sizeof(Vec), low_bytes(digit));
        rest >>= LIMB_BITS;
      }
    }
  }
  return unit;
}

#if LANES > 4
// Sums in each lane eight codes times their inputs.
template <class Codes>
INLINE Vec limb_products(Bits packed, const float* limbs) {
  const Bits codes[] = {Codes::to_bytes(packed & 0x0f0f0f0f), Codes::to_bytes(packed >> 4 & 0x0f0f0f0f)};
  const Bits* inputs = reinterpret_cast<const Bits*>(limbs);
  Ints sums{};
#if LANES == 16
  if (__builtin_cpu_supports("avx512vnni")) {  // the same integers, in fewer steps
    UNROLL for (int limb = LIMBS - 1; limb >= 0; limb--) sums =
        add_byte_products(sums * (1 << LIMB_BITS), codes, inputs + 2 * limb);
    return to_floats(sums);
  }
#endif
  UNROLL for (int limb = 0; limb < LIMBS; limb++) sums +=
      byte_products(codes, inputs + 2 * limb, 1 << limb * LIMB_BITS);
  return to_floats(sums);
}
#endif

}  // namespace
