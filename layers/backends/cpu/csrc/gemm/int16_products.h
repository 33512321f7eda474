// Products of int16 inputs: with 8-bit integer codes as they are, and with other weights rounded too.
#pragma once

#include "gemm/integer_tile.h"
#include "gemm/quantized_weight.h"

#if defined(HAS_PAIR_PRODUCTS) || defined(HAS_SPLIT_PRODUCTS)
namespace {

struct Int16Product {
  using Record = Int16Record;
#ifdef HAS_SPLIT_PRODUCTS
  static constexpr int PARTS = 2;
  static INLINE Ints add(Ints sums, Bits codes, SharedWord bytes) {
    return add_quad_products(sums, codes, bytes);
  }
#else
  static constexpr int PARTS = 1;
  static INLINE Ints add(Ints sums, Bits weights, SharedWord inputs) {
    return add_pair_products(sums, weights, inputs);
  }
#endif
  Index first;

  INLINE Int16Product(Index block, Index words) : first(block * words * PARTS) {}
  static INLINE Index words_of(IntegerPanel panel) { return panel.words; }
  INLINE Ints start(const float*) const { return Ints{}; }
  INLINE uint32_t word(const float* record, Index w) const { return read<uint32_t>(record + first + w); }
  INLINE float unit(const float* record) const { return record[Record::UNIT]; }
  static INLINE Ints total(Ints sums) { return sums; }
};

// Gives the most columns of the chunk [begin, end) that share a scale wherever they start.
inline Index block_size(const Weight& weight, Index begin, Index end) {
  return std::gcd(std::gcd(weight.group, Int16Record::COLUMNS), round_up(end - begin, RUN));
}

#ifdef HAS_SPLIT_PRODUCTS
// Codes without zeros multiply as they are.
inline IntegerPanel pack_int16(const QuantizedWeight<Int8>& strip, Index count, Index begin, Index end) {
  constexpr Index AT_ONCE = LANES * RUN;  // the most that `each_transposed_block` takes
  const Index block = std::gcd(block_size(strip.weight, begin, end), AT_ONCE);
  const IntegerPanel panel{strip.space.panel(), ceil_div(end - begin, block), block / 4};
  for (Index k = begin; k < end; k += AT_ONCE) {
    const auto copy = [&](Index number, Index j, const float* codes, Vec scale, Vec) {
      const Index b = (k - begin) / block + number;
      for (Index w = 0; w < panel.words; w++) vec(panel.at(b, w) + j) = vec(codes + w * PANEL);
      vec(panel.scales(b) + j) = scale;
    };
    strip.each_transposed_block(count, k, std::min(end, k + AT_ONCE), block, copy);
  }
  return panel;
}
#else
// Rounds a float panel of `depth` rows in place, as the inputs were. Its padding gives an odd row its pair.
inline IntegerPanel rounded_panel(float* values, Index depth) {
  const IntegerPanel panel{values, 1, ceil_div(depth, 2)};
  Vec peaks[TILE_VECTORS] = {}, squares[TILE_VECTORS] = {}, units[TILE_VECTORS], inverses[TILE_VECTORS];
  for (Index k = 0; k < depth; k++) {
    UNROLL for (int v = 0; v < TILE_VECTORS; v++) {
      const Vec x = vec(values + k * PANEL + v * LANES);
      peaks[v] = peak_of(peaks[v], x), squares[v] += x * x;
    }
  }
  UNROLL for (int v = 0; v < TILE_VECTORS; v++) {
    const Vec peak = peaks[v], sum = squares[v];
    for (int i = 0; i < LANES; i++) units[v][i] = Int16Record::unit_for(peak[i], sum[i]);
    inverses[v] = 1 / units[v];
  }
  for (Index w = 0; w < panel.words; w++) {
    UNROLL for (int v = 0; v < TILE_VECTORS; v++) {
      const float* pair = values + 2 * w * PANEL + v * LANES;
      vec(values + w * PANEL + v * LANES) = (Vec)pair_of(
          rounded_in_low_bits(vec(pair) * inverses[v]), rounded_in_low_bits(vec(pair + PANEL) * inverses[v]));
    }
  }
  UNROLL for (int v = 0; v < TILE_VECTORS; v++) vec(panel.scales(0) + v * LANES) = units[v];
  return panel;
}

template <class Strip>
IntegerPanel pack_int16(const Strip& strip, Index count, Index begin, Index end) {
  strip.pack(count, begin, end);
  return rounded_panel(strip.space.panel(), end - begin);
}

// A code less its zero is exact in int16, and so small that no sum of a chunk overflows.
inline IntegerPanel pack_int16(const QuantizedWeight<Int8>& strip, Index count, Index begin, Index end) {
  const Index block = block_size(strip.weight, begin, end);
  const IntegerPanel panel{strip.space.panel(), ceil_div(end - begin, block), block / 2};
  strip.each_transposed_block(count, begin, end, block,
                              [&](Index b, Index j, const float* codes, Vec scale, Vec zero) {
                                const Ints whole_zero = __builtin_convertvector(zero, Ints);
                                for (Index w = 0; w < block / 4; w++) {
                                  const Bits four = (Bits)vec(codes + w * PANEL);
                                  const auto value = [&](int byte) {
                                    return (Bits)(((Ints)(four << (24 - 8 * byte)) >> 24) - whole_zero);
                                  };
                                  vec(panel.at(b, 2 * w) + j) = (Vec)pair_of(value(0), value(1));
                                  vec(panel.at(b, 2 * w + 1) + j) = (Vec)pair_of(value(2), value(3));
                                }
                                vec(panel.scales(b) + j) = scale;
                              });
  return panel;
}
#endif

#ifdef HAS_SPLIT_PRODUCTS
// Gives sums whose lanes add up to the product of `block` codes with the split int16 at `x`.
template <Index block>
INLINE Ints split_products(const char* codes, const float* x) {
  Ints high{}, low{};
  UNROLL for (int v = 0; v < block / 4 / LANES; v++) {
    const Bits own = read<Bits>(codes + v * sizeof(Bits));
    const Vec first = vec(x + 2 * v * LANES), second = vec(x + (2 * v + 1) * LANES);
    high = add_quad_products(high, own, (Bits)shuffle<Pick::evens>(first, second));
    low = add_quad_products(low, own, (Bits)shuffle<Pick::odds>(first, second));
  }
  return high * 256 + low;
}
#endif

// Multiplies some inputs from `first` on by a tile's rows, summing `block` columns at a time as integers.
template <int inputs, Index block>
void multiply_int16_tile(const QuantizedWeight<Int8>& strip, Records<Int16Record> records, Index first,
                         const QuantizedWeight<Int8>::Tile& tile, Floats c) {
  const float* scales = strip.space.scales(0);
  const Index column = strip.space.groups, pace = ceil_div(block, tile.passes);
  const Index blocks_each = strip.weight.group / block;
  Vec totals[inputs][STREAMS] = {};
  for (Index at = 0, ahead = tile.lead, left = blocks_each; at < strip.stride;) {
    const float *record = records.at(at, first), *x = record;
    const Index end = std::min(strip.stride, at + Int16Record::COLUMNS);
    Vec sums[inputs][STREAMS] = {};
    do {
      UNROLL for (int j = 0; j < STREAMS; j++) {
        prefetch_run(tile.codes[j] + ahead);
        Ints whole[inputs];
#ifdef HAS_SPLIT_PRODUCTS
        UNROLL for (int i = 0; i < inputs; i++) {
          whole[i] = split_products<block>(tile.codes[j] + at, x + i * Int16Record::SIZE);
        }
#else
        UNROLL for (int v = 0; v < block / 2 / LANES; v++) {
          const Bits codes = signed_pairs(tile.codes[j] + at + v * 2 * LANES);
          UNROLL for (int i = 0; i < inputs; i++) {
            const Bits own = (Bits)vec(x + i * Int16Record::SIZE + v * LANES);
            whole[i] = v ? add_pair_products(whole[i], codes, own) : pair_products(codes, own);
          }
        }
#endif
        UNROLL for (int i = 0; i < inputs; i++) sums[i][j] =
            in_register(sums[i][j] + to_floats(whole[i]) * scales[j * column]);
      }
      if (--left == 0) left = blocks_each, scales++;
    } while (ahead += pace, x += block / 2, (at += block) < end);
    UNROLL for (int i = 0; i < inputs; i++) {
      UNROLL for (int j = 0; j < STREAMS; j++) totals[i][j] +=
          sums[i][j] * record[i * Int16Record::SIZE + Int16Record::UNIT];
    }
  }
  UNROLL for (int i = 0; i < inputs; i++) {
    const Quad products = sums_of(totals[i][0], totals[i][1], totals[i][2], totals[i][3]);
    UNROLL for (int j = 0; j < STREAMS; j++) * c.at(i, j) = products[j];
  }
}

// c[rows, count] = inputs @ strip[:count].T for codes without zeros, reading them once as they lie. No
// input's result depends on the others.
inline void multiply_few_int16(const QuantizedWeight<Int8>& strip, Records<Int16Record> inputs, Floats c,
                               Index count) {
  const bool by_lines = strip.weight.group % 64 == 0 && strip.stride % 64 == 0;
  strip.each_tile<REGISTERS / 8>(
      c, inputs.rows, count, [&](auto rows, Index r, const auto& tile, Floats output) {
        if (by_lines) return multiply_int16_tile<rows.value, 64>(strip, inputs, r, tile, output);
        multiply_int16_tile<rows.value, RUN>(strip, inputs, r, tile, output);
      });
}

// c[rows, PANEL] = inputs @ strip[:count].T
template <class Strip>
void multiply_many_int16(const Strip& strip, Records<Int16Record> inputs, float* c, Index count) {
  std::fill_n(c, inputs.rows * PANEL, 0.0f);
  for (Index k = 0; k < strip.space.depth; k += Int16Record::COLUMNS) {
    const Index end = std::min(strip.space.depth, k + Int16Record::COLUMNS);
    multiply_integers<Int16Product>(inputs, k, pack_int16(strip, count, k, end), c, strip);
  }
}

}  // namespace
#endif
