// Products with a quantized weight.
#pragma once

#include "gemm/activation_split.h"
#include "gemm/microkernels.h"
#include "gemm/quant_formats.h"
#include "gemm/workspace.h"

namespace {

// Multiplies by the rows of a quantized weight from `first` on. It has the methods of `FloatWeight`.
template <class Codes>
class QuantizedWeight {
 public:
  QuantizedWeight(const Weight& weight, Index first, Workspace& space)
      : weight(weight), first(first), space(space) {}

  void multiply_few(Floats a, Floats c, Index rows, Index count) const {
    prepare(a, rows);
    const Index spread = ceil_div(count, STREAMS), passes = ceil_div(rows, PAIR);
    for (Index j = 0; j < spread; j++) {
      Tile tile{stream_lead(passes, stride), passes};
      for (int i = 0; i < STREAMS; i++)
        tile.codes[i] = at(tile.rows[i] = std::min(j + i * spread, count - 1));
      for (Index r = 0; r < rows; r += PAIR, tile.lead += stride / passes) {
        with_count<PAIR>(rows - r, [&](auto inputs) {
          multiply_tile<inputs.value>(a, r, tile, {c.at(r, j), c.row, spread});
        });
      }
    }
  }

  void pack(Index count, Index begin, Index end) const {
    const Stored values = expanded(0, count, begin, end, DEPTH_CHUNK);
    pack_transposed<Float32>(space.panel(), [&](Index i) { return values.at(i); }, count, 0, end - begin);
  }

  void add_rows(Floats a, Floats c, Index rows, Index count) const {
    for (Index k = 0; k < count; k += 4) {
      const Index depth = std::min<Index>(4, count - k);
      prefetch(at(k + 16), 4 * stride);
      const Stored values = expanded(k, depth, 0, space.depth, padded_row(space.depth));
      add_products<Float32>(a.from(0, k), values, c, rows, depth, space.depth);
    }
  }

 private:
  const char* at(Index row) const { return weight.data + (first + row) * stride; }

  // Calls body(i, scales, offsets) for each vector of a row's groups [begin, end), with zeros past the end.
  // A value is its decoded code times the scale, less the offset.
  template <class Body>
  INLINE void each_scale(Index row, Index begin, Index end, Body body) const {
    const Index block = weight.block_rows == 1 ? first + row : (first + row) / weight.block_rows;
    const Index start = block * groups + begin, count = end - begin, ahead = 4 * groups;
    const char* zeros = weight.zeros ? weight.zeros + start : nullptr;
    const auto read_as = [&](auto type) __attribute__((always_inline)) {
      const char* stored = weight.scales + start * type.size;
      prefetch(stored + ahead * type.size, count * type.size);
      if (zeros) prefetch(zeros + ahead, count);
      const auto step = [&](Index i, auto fetch) __attribute__((always_inline)) {
        const Vec scale = fetch(type, stored);
        body(i, scale * Codes::UNIT, zeros ? fetch(Signed8{}, zeros) * scale : Vec{});
      };
      Index i = 0;
      for (; i + LANES <= count; i += LANES)
        step(i, [&](auto format, const char* from) { return format.load(from + i * format.size); });
      if (i < count)
        step(i, [&](auto format, const char* from) {
          return load_last<decltype(format)>(from, i, count, start);
        });
    };
    weight.dtype == Dtype::uint8 ? read_as(E8M0{}) : with_type(weight.dtype, read_as);
  }

  // Expands columns [begin, end) of some rows into floats, up to a whole run.
  Stored expanded(Index first_row, Index count, Index begin, Index end, Index row_size) const {
    const Index first_group = begin / weight.group, last_group = ceil_div(end, weight.group);
    float *scales = space.scales(0), *offsets = space.scales(1);
    for (Index i = 0; i < count; i++) {
      each_scale(first_row + i, first_group, last_group,
                 [=](Index g, Vec scale, Vec offset) { vec(scales + g) = scale, vec(offsets + g) = offset; });
      const char* run = at(first_row + i) + begin / RUN * Codes::BYTES;
      float* to = space.values() + i * row_size;
      for (Index k = begin, g = 0; k < end; g++) {
        const Vec scale = splat(scales[g]), offset = splat(offsets[g]);
        for (const Index last = std::min(end, (first_group + g + 1) * weight.group); k < last; k += RUN) {
          UNROLL for (int v = 0; v < RUN_VECTORS; v++) vec(to + v * LANES) =
              Codes::decode(run, v) * scale - offset;
          run += Codes::BYTES, to += RUN;
        }
      }
    }
    return {reinterpret_cast<const char*>(space.values()), row_size * 4};
  }

  struct Tile {
    Index lead, passes;  // how far ahead to fetch, and over how many passes that is spread
    Index rows[STREAMS];
    const char* codes[STREAMS];
  };

  void prepare(Floats a, Index rows) const {
    if (space.prepared_for == std::pair(weight.group, by_limbs)) return;
    space.prepared_for = {weight.group, by_limbs};
    for (Index r = 0; r < rows; r++) {
      std::fill(space.sums(r), space.limbs(r), 0.0f);
      std::fill_n(space.limbs(r) + space.depth / SPAN * SPAN_FLOATS, SPAN_FLOATS, 0.0f);
      for (Index g = 0; g < groups; g++) {
        const Index begin = g * weight.group, end = std::min(runs * RUN, begin + weight.group);
        Vec sum{};
        for (Index k = begin; k < end; k += LANES) sum += vec(a.at(r) + k);
        space.sums(r)[g] = sum_of(sum);
        space.units(r)[g] = by_limbs ? cut_into_limbs(a.at(r), begin, end, space.limbs(r)) : 1;
      }
    }
  }

  // Scales and zeros are applied to sums, and not to each code. No input's result depends on the others.
  template <int inputs>
  void multiply_tile(Floats a, Index r, const Tile& tile, Floats c) const {
    Vec totals[inputs][STREAMS];
    const float bias = by_limbs ? Codes::BIAS : 0, *sums = space.sums(r), *units = space.units(r);
    const Index next_input = space.sums(1) - space.sums(0), next_scales = space.groups;
    for (int j = 0; j < STREAMS; j++) {
      float* scales = space.scales(j * PAIR);
      Vec offsets[inputs] = {};
      each_scale(tile.rows[j], 0, groups, [&](Index g, Vec scale, Vec offset) __attribute__((always_inline)) {
        UNROLL for (int i = 0; i < inputs; i++) {
          offsets[i] -= (Codes::BIAS ? offset + bias * scale : offset) * vec(sums + i * next_input + g);
          vec(scales + i * next_scales + g) = scale * vec(units + i * next_input + g);
        }
      });
      UNROLL for (int i = 0; i < inputs; i++) {
        vec(scales + i * next_scales + round_up(groups, LANES)) = Vec{};
        totals[i][j] = offsets[i];
      }
    }
    if (by_limbs) {
      for (int i = 0; i < inputs; i++)
        add_limb_products(space.limbs(r + i), space.scales(i), tile, totals[i]);
    } else {
      add_float_products(a.from(r), tile, totals);
    }
    UNROLL for (int i = 0; i < inputs; i++) {
      const Quad products = sums_of(totals[i][0], totals[i][1], totals[i][2], totals[i][3]);
      UNROLL for (int j = 0; j < STREAMS; j++) * c.at(i, j) = products[j];
    }
  }

  template <int inputs>
  void add_float_products(Floats a, const Tile& tile, Vec (&totals)[inputs][STREAMS]) const {
    Vec sums[inputs][STREAMS];
    UNROLL for (int i = 0; i < inputs * STREAMS; i++) sums[i / STREAMS][i % STREAMS] =
        totals[i / STREAMS][i % STREAMS];
    const float *scales = space.scales(0), *x = a.data;
    const Index column = PAIR * space.groups, pace = ceil_div(Codes::BYTES, tile.passes);
    for (Index at = 0, ahead = tile.lead, left = runs_each; at < stride;
         at += Codes::BYTES, ahead += pace, x += RUN) {
      UNROLL for (int j = 0; j < STREAMS; j++) {
        prefetch_run(tile.codes[j] + ahead);
        Vec partial[inputs];
        UNROLL for (int v = 0; v < RUN_VECTORS; v++) {
          const Vec values = in_register(Codes::decode(tile.codes[j] + at, v));
          UNROLL for (int i = 0; i < inputs; i++) {
            const Vec own = vec(x + i * a.row + v * LANES);
            partial[i] = in_register(v ? partial[i] + values * own : values * own);
          }
        }
        UNROLL for (int i = 0; i < inputs; i++) sums[i][j] =
            in_register(sums[i][j] + partial[i] * scales[j * column]);
      }
      if (--left == 0) left = runs_each, scales++;
    }
    UNROLL for (int i = 0; i < inputs * STREAMS; i++) totals[i / STREAMS][i % STREAMS] =
        sums[i / STREAMS][i % STREAMS];
  }

  void add_limb_products(const float* limbs, const float* scales, const Tile& tile,
                         Vec (&totals)[STREAMS]) const {
#if LANES > 4
    Vec sums[] = {totals[0], totals[1], totals[2], totals[3]};
    const Index column = PAIR * space.groups, pace = ceil_div(sizeof(Vec), tile.passes),
                whole = runs / SPAN_RUNS * sizeof(Vec);
    const Bits group_of_lane = lane_numbers() * static_cast<uint32_t>(groups_each) / LANES;
    Index at = 0, ahead = tile.lead;
    const auto add = [&](auto fetch) __attribute__((always_inline)) {
      UNROLL for (int j = 0; j < STREAMS; j++) {
        prefetch_run(tile.codes[j] + ahead);
        const Vec scale = permute(read<Vec>(scales + j * column), group_of_lane);
        sums[j] = in_register(sums[j] + limb_products<Codes>(fetch(tile.codes[j] + at), limbs) * scale);
      }
    };
    for (Index left = spans_each; at < whole; at += sizeof(Vec), ahead += pace, limbs += SPAN_FLOATS) {
      add(read<Bits>);
      if (--left == 0) left = spans_each, scales += groups_each;
    }
    if (at < stride) add([&](const char* from) { return first_words(from, (stride - at) / 4); });
    UNROLL for (int j = 0; j < STREAMS; j++) totals[j] = sums[j];
#endif
  }

  const Weight& weight;
  const Index first;
  Workspace& space;
  const Index runs = ceil_div(space.depth, RUN), stride = runs * Codes::BYTES;
  const Index groups = ceil_div(space.depth, weight.group), runs_each = weight.group / RUN;
  const Index spans_each = ceil_div(weight.group, SPAN), groups_each = ceil_div(SPAN, weight.group);
  const bool by_limbs = Codes::BYTES < RUN && takes_limbs(weight.group);
};

}  // namespace
