// Products of int8 inputs with 4-bit codes. The weights are not rounded again.
#pragma once

#include "gemm/integer_tile.h"
#include "gemm/quantized_weight.h"

#ifdef HAS_QUAD_PRODUCTS
namespace {

// A block is a run. Its weights are -16 to 16, plus the bias.
struct Int8Product {
  using Record = Int8Record;
  static constexpr int PARTS = 1;
  Index lane;

  INLINE Int8Product(Index run, Index) : lane(Record::lane_of(run)) {}
  static INLINE Index words_of(IntegerPanel) { return Record::WORDS; }
  INLINE Ints start(const float* record) const {
    return Ints{} + read<int32_t>(record + Record::START + lane);
  }
  INLINE uint32_t word(const float* record, Index w) const {
    return read<uint32_t>(record + w * LANES + lane);
  }
  INLINE float unit(const float* record) const { return record[Record::UNIT + lane]; }
  static INLINE Ints add(Ints sums, Bits weights, SharedWord inputs) {
    return add_quad_products(sums, weights, inputs);
  }
  static INLINE Ints total(Ints sums) { return total_of_quads(sums); }
};

// Gives a byte to each even code (half 0) or each odd code (half 1) of a word.
template <class Codes>
INLINE Bits half_of(Vec word, int half) {
  return Codes::to_bytes((Bits)word >> 4 * half & 0x0f0f0f0f);
}

// c[rows, PANEL] = inputs @ strip[:count].T
template <class Codes>
void multiply_many_int8(const QuantizedWeight<Codes>& strip, Records<Int8Record> inputs, float* c,
                        Index count) {
  constexpr float ROOM = Int8Record::BIAS - Codes::BIAS;  // Zeros up to this are subtracted from the codes.
  const auto within_room = [&](Vec zero) { return zero > ROOM ? splat(ROOM) : larger(zero, Vec{}); };
  std::fill_n(c, inputs.rows * PANEL, 0.0f);
  for (Index k = 0; k < strip.space.depth; k += Int8Record::COLUMNS) {
    const Index end = std::min(strip.space.depth, k + Int8Record::COLUMNS);
    const IntegerPanel panel{strip.space.panel(), ceil_div(end - k, RUN), Int8Record::WORDS};
    Vec excess{};
    strip.each_transposed_block(
        count, k, end, RUN, [&](Index run, Index j, const float* codes, Vec scale, Vec zero) {
          const Bits shift = (Bits) __builtin_convertvector(ROOM - within_room(zero), Ints) * 0x01010101;
          UNROLL for (int w = 0; w < Int8Record::WORDS; w++) {
            vec(panel.at(run, w) + j) = (Vec)(half_of<Codes>(vec(codes + w / 2 * PANEL), w % 2) + shift);
          }
          vec(panel.scales(run) + j) = scale;
          excess = peak_of(excess, zero - within_room(zero));
        });
    multiply_integers<Int8Product>(inputs, k, panel, c, strip);
    if (max_of(excess) == 0) continue;
    // Few checkpoints have such zeros. What is left of them is the scale of a second weight, all of ones.
    strip.each_transposed_block(
        count, k, end, RUN, [&](Index run, Index j, const float*, Vec scale, Vec zero) {
          for (int w = 0; w < Int8Record::WORDS; w++)
            vec(panel.at(run, w) + j) = (Vec)(Quads{} + uint8_t{Int8Record::BIAS + 1});
          vec(panel.scales(run) + j) = (within_room(zero) - zero) * scale;
        });
    multiply_integers<Int8Product>(inputs, k, panel, c, strip);
  }
}

// Holds one row's codes for the chunk of a record, with each run in the lane that its inputs have.
template <class Codes>
struct ChunkOfCodes {
  static constexpr Index BYTES = LANES * Codes::BYTES;
  Bits words[Int8Record::WORDS];
  Vec scale, zero;

  INLINE void unpack(const char* from) {
    Vec evens[2], odds[2];
    UNROLL for (int i = 0; i < 2; i++) {
      const Vec first = in_register(read<Vec>(from + 2 * i * sizeof(Vec)));
      const Vec second = in_register(read<Vec>(from + (2 * i + 1) * sizeof(Vec)));
      evens[i] = shuffle<Pick::near_evens>(first, second), odds[i] = shuffle<Pick::near_odds>(first, second);
    }
    const Vec packed[] = {
        shuffle<Pick::near_evens>(evens[0], evens[1]), shuffle<Pick::near_evens>(odds[0], odds[1]),
        shuffle<Pick::near_odds>(evens[0], evens[1]), shuffle<Pick::near_odds>(odds[0], odds[1])};
    UNROLL for (int w = 0; w < Int8Record::WORDS; w++) words[w] = half_of<Codes>(packed[w / 2], w % 2);
  }
};

// totals[input][first + row] += the products of that input's record with that row's chunk
template <int inputs, class Codes, int rows>
INLINE void add_chunk_products(const ChunkOfCodes<Codes> (&chunks)[rows], const float* records,
                               Vec (*totals)[STREAMS], int first) {
  const auto part = [&](int input, Index at) { return vec(records + input * Int8Record::SIZE + at); };
  Ints sums[inputs][rows];
  UNROLL for (int w = 0; w < Int8Record::WORDS; w++) {
    UNROLL for (int r = 0; r < inputs; r++) {
      const Ints start = Codes::BIAS ? (Ints)part(r, Int8Record::START) : Ints{};
      UNROLL for (int i = 0; i < rows; i++) {
        sums[r][i] = add_quad_products(w ? sums[r][i] : start, chunks[i].words[w], (Bits)part(r, w * LANES));
      }
    }
  }
  UNROLL for (int r = 0; r < inputs; r++) {
    const Vec sum = part(r, Int8Record::SUM), unit = part(r, Int8Record::UNIT);
    UNROLL for (int i = 0; i < rows; i++) {
      const Vec whole = to_floats(total_of_quads(sums[r][i])) - chunks[i].zero * sum;
      totals[r][first + i] += whole * (chunks[i].scale * unit);
    }
  }
}

// Holds a chunk's first group, and how many groups after that each lane's is.
struct GroupsOfChunk {
  Bits of_lanes;
  Index first;
};

// Lanes past a row's end get its last group, since the next row's scale might not be finite.
inline const GroupsOfChunk* list_groups(const Workspace& space, Index group) {
  const auto groups = reinterpret_cast<GroupsOfChunk*>(space.panel());
  const Index runs = ceil_div(space.depth, RUN), runs_each = group / RUN;
  for (Index run = 0; run < runs; run += LANES) {
    const Vec own = to_floats((Ints)Int8Record::run_of_lanes()), last = splat(runs - run - 1);
    const Vec places = (own < last ? own : last) + (run % runs_each + 0.5f);
    groups[run / LANES] = {(Bits) __builtin_convertvector(places / float(runs_each), Ints), run / runs_each};
  }
  return groups;
}

// Gives `bytes` of an array in a place where `slack` more may be read: as they lie, or as a copy in `spare`.
INLINE const char* with_slack(const char* from, Index bytes, Index slack, const char* end, float* spare) {
  if (__builtin_expect(end - from >= bytes + slack, 1)) return from;
  return static_cast<const char*>(std::memcpy(spare, from, bytes));
}

// With a `single` input, the totals stay in registers.
template <class Scale, bool single, class Codes>
void multiply_streams(const QuantizedWeight<Codes>& strip, Records<Int8Record> inputs, Floats c,
                      Index count) {
  using Chunk = ChunkOfCodes<Codes>;
  constexpr int TOGETHER = REGISTERS / 16;
  const Weight& weight = strip.weight;
  const Workspace& space = strip.space;
  const Index rows = single ? 1 : inputs.rows, spread = ceil_div(count, STREAMS), stride = strip.stride;
  const Index all_scales = ceil_div(weight.rows, weight.block_rows) * strip.groups;
  const GroupsOfChunk* const groups = list_groups(space, weight.group);
  const bool has_zeros = weight.zeros;

  for (Index j = 0; j < spread; j++) {
    const char *codes[STREAMS], *scales[STREAMS], *zeros[STREAMS] = {};
    for (int i = 0; i < STREAMS; i++) {
      const Index row = std::min(j + i * spread, count - 1), start = strip.first_scale(row);
      strip.prefetch_after(row, count);
      // Past its end a row meets inputs of zero, so whatever codes follow do no harm.
      codes[i] = with_slack(strip.at(row), stride, Chunk::BYTES, strip.end_of_codes(),
                            space.spare() + i * padded_row(space.depth));
      scales[i] = with_slack(weight.scales + start * Scale::size, strip.groups * Scale::size,
                             LANES * Scale::size, weight.scales + all_scales * Scale::size, space.scales(i));
      if (has_zeros)
        zeros[i] =
            with_slack(weight.zeros + start, strip.groups, LANES, weight.zeros + all_scales, space.zeros(i));
    }
    Vec totals[single ? 1 : FEW_ROWS][STREAMS];
    for (Index r = 0; r < rows; r++) {
      UNROLL for (Vec& total : totals[r]) total = Vec{};
    }
    const float* records = inputs.data;
    const GroupsOfChunk* own = groups;
    for (Index at = 0; at < stride; at += Chunk::BYTES, own++, records += rows * Int8Record::SIZE) {
      UNROLL for (int first = 0; first < STREAMS; first += TOGETHER) {
        Chunk chunks[TOGETHER];
        UNROLL for (int i = 0; i < TOGETHER; i++) {
          const char* from = codes[first + i] + at;
          UNROLL for (Index line = 0; line < Chunk::BYTES; line += 64) prefetch_run(from + 512 + line);
          chunks[i].unpack(from);
          const Vec scale = Scale::load(scales[first + i] + own->first * Scale::size) * Codes::UNIT;
          const Vec zero = has_zeros ? Signed8::load(zeros[first + i] + own->first) / Codes::UNIT : Vec{};
          chunks[i].scale = permute(scale, own->of_lanes), chunks[i].zero = permute(zero, own->of_lanes);
        }
        Index r = 0;  // Two inputs at a time hide the latency of their sums.
        for (; r + 2 <= rows; r += 2)
          add_chunk_products<2>(chunks, records + r * Int8Record::SIZE, totals + r, first);
        if (r < rows) add_chunk_products<1>(chunks, records + r * Int8Record::SIZE, totals + r, first);
      }
    }
    for (Index r = 0; r < rows; r++) {
      const Quad products = sums_of(totals[r][0], totals[r][1], totals[r][2], totals[r][3]);
      UNROLL for (int i = 0; i < STREAMS; i++) * c.at(r, j + i * spread) = products[i];
    }
  }
}

// c[rows, count] = inputs @ strip[:count].T, reading the codes and scales once as they lie. No input's result
// depends on the others.
template <class Codes>
void multiply_few_int8(const QuantizedWeight<Codes>& strip, Records<Int8Record> inputs, Floats c,
                       Index count) {
  strip.with_scale_type([&](auto type) {
    if (inputs.rows == 1) return multiply_streams<decltype(type), true>(strip, inputs, c, count);
    multiply_streams<decltype(type), false>(strip, inputs, c, count);
  });
}

}  // namespace
#endif
