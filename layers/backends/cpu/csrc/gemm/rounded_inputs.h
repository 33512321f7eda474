// Inputs rounded to integers. A record holds a chunk of one row, as 32-bit words and their units.
//
// The unit of inputs that are not finite is NaN, and so are all of their products.
#pragma once

#include "core/simd_int.h"

namespace {

// Gives the unit for a step of about this size, which has a finite inverse. Zeros get a unit of one, since a
// tiny one would lead to subnormals, which are slow.
template <class T>
INLINE T usable_unit(T step, T peak) {
  const T floor = peak == 0 ? T{} + 1 : T{} + 0x1p-126f;
  return (step > floor ? step : floor) + peak * 0;
}

// Holds int16 in pairs, or split into bytes where products want that, with one unit for the chunk.
struct Int16Record {
  static constexpr Index COLUMNS = 256, UNIT = COLUMNS / 2, SIZE = UNIT + 16;
  static constexpr float PEAK = 127 * 256 + 127;  // It is the most that two signed bytes can hold.

  // Gives the integers of a chunk a norm of 46,000 at most. By Cauchy-Schwarz, the product of two such chunks
  // then fits in int32. Where the squares have overflowed or underflowed, the peak bounds the norm.
  static INLINE float unit_for(float peak, float squares) {
    const float by_norm = peak > 1e-15f && peak < 1e15f ? std::sqrt(squares) / 46000 : peak * (16.0f / 46000);
    return usable_unit(std::max(by_norm, peak * (1 / PEAK)), peak);
  }

  // `x` is padded to whole runs.
  static void fill(float* record, const float* x, Index count) {
    Vec peak{}, squares{};
    for (Index k = 0; k < count; k += 2 * LANES) {
      const Vec first = vec(x + k), second = vec(x + k + LANES);
      peak = peak_of(peak, peak_of(peak_of(Vec{}, first), second));
      squares += first * first + second * second;
    }
    const float poison = sum_of(peak * 0.0f);  // `max_of` may pass over NaN
    const float inverse = 1 / (record[UNIT] = unit_for(max_of(peak) + poison, sum_of(squares)));
    for (Index k = 0; k < round_up(count, RUN); k += 2 * LANES) {  // Codes are multiplied in whole runs.
      const Vec first = vec(x + k), second = vec(x + k + LANES);
      Bits pairs = pair_of(rounded_in_low_bits(shuffle<Pick::evens>(first, second) * inverse),
                           rounded_in_low_bits(shuffle<Pick::odds>(first, second) * inverse));
#ifdef HAS_SPLIT_PRODUCTS
      pairs = split_pairs(pairs);
#endif
      vec(record + k / 2) = (Vec)pairs;
    }
  }
};

// Holds int8 in fours, with a unit for each run. Each run has a lane of its own in all of the vectors.
//
// A word of 4-bit codes meets two words of inputs: its even columns, and its odd ones.
struct Int8Record {
  static constexpr int WORDS = RUN / 4;  // of a run
  // Codes are made unsigned by adding this. START holds the sums that take it away again.
  static constexpr int BIAS = 16;
  static constexpr Index COLUMNS = LANES * RUN, UNIT = WORDS * LANES, SUM = UNIT + LANES, START = SUM + LANES,
                         SIZE = round_up(START + LANES, 16);

  // This is the order that the cheapest shuffles give to the codes.
  static constexpr Index lane_of(Index run) { return run % (LANES / 4) * 4 + run / (LANES / 4); }
  static INLINE Bits run_of_lanes() { return lane_numbers() % 4 * (LANES / 4) + lane_numbers() / 4; }

#ifdef HAS_QUAD_PRODUCTS
  static void fill(float* record, const float* x, Index count) {
    Vec columns[RUN / LANES][LANES], peak{};
    for (int v = 0; v < RUN / LANES; v++) {
      UNROLL for (int run = 0; run < LANES; run++) {
        columns[v][lane_of(run)] = run * RUN < count ? vec(x + run * RUN + v * LANES) : Vec{};
      }
      transpose(columns[v]);
      UNROLL for (Vec column : columns[v]) peak = peak_of(peak, column);
    }
    const Vec unit = usable_unit(peak * (1.0f / 127), peak), inverse = 1 / unit;
    Ints start{};
    UNROLL for (int w = 0; w < WORDS; w++) {
      Bits word{};
      UNROLL for (int byte = 0; byte < 4; byte++) {
        const int k = w / 2 * 8 + 2 * byte + w % 2;
        word |= (rounded_in_low_bits(columns[k / LANES][k % LANES] * inverse) & 255) << 8 * byte;
      }
      vec(record + w * LANES) = (Vec)word;
      start = add_quad_products(start, (Bits)(Quads{} + BIAS), (Bits)(-(Quads)word));
    }
    vec(record + UNIT) = unit;
    vec(record + SUM) = to_floats(total_of_quads(start)) * (-1.0f / BIAS);
    vec(record + START) = (Vec)start;
  }
#endif
};

}  // namespace
