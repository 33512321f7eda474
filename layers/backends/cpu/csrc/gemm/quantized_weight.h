// Reads a quantized weight, and multiplies by it in float32.
#pragma once

#include "gemm/microkernels.h"
#include "gemm/quant_formats.h"
#include "gemm/workspace.h"

namespace {

// Multiplies by the rows of a quantized weight from `first` on. It has the methods of `FloatWeight`.
template <class Codes>
struct QuantizedWeight {
  const Weight& weight;
  const Index first;
  const Workspace& space;
  const Index stride = bytes_of(round_up(space.depth, RUN)), groups = ceil_div(space.depth, weight.group);
  const Index scale_size = size_of(weight.dtype);

  static constexpr Index bytes_of(Index columns) { return columns * Codes::BYTES / RUN; }
  const char* at(Index row) const { return weight.data + (first + row) * stride; }
  const char* end_of_codes() const { return weight.data + weight.rows * stride; }

  // Asked whether a block has one row, GCC would divide in either case.
  INLINE Index first_scale(Index row) const {
    return (weight.block_rows > 1 ? (first + row) / weight.block_rows : first + row) * groups;
  }

  template <class Body>
  INLINE void with_scale_type(Body body) const {
    weight.dtype == Dtype::uint8 ? body(E8M0{}) : with_type(weight.dtype, body);
  }

  // Fetches the scales and zeros that a stream needs next, and those that it needs in the next strip.
  INLINE void prefetch_after(Index row, Index strip_rows) const {
    prefetch_scales<FIRST_CACHE>(row + 1), prefetch_scales<SECOND_CACHE>(row + strip_rows);
  }

  struct Tile {
    Index lead, passes;  // how far ahead to fetch, and over how many passes that is spread
    const char* codes[STREAMS];
  };

  // Calls body(inputs, first input, tile, output) for STREAMS rows and up to `most` inputs at a time. The
  // rows' scales and zeros are in the workspace.
  template <int most, class Body>
  INLINE void each_tile(Floats c, Index rows, Index count, Body body) const {
    const Index spread = ceil_div(count, STREAMS), passes = ceil_div(rows, most), pass = stride / passes;
    for (Index j = 0; j < spread; j++) {
      Tile tile{stream_lead(passes, stride), passes};
      for (int i = 0; i < STREAMS; i++) {
        const Index row = std::min(j + i * spread, count - 1);
        tile.codes[i] = at(row), prefetch_after(row, count), write_scales(row, i);
      }
      for (Index r = 0; r < rows; r += most, tile.lead += pass)
        with_count<most>(rows - r,
                         [&](auto inputs) { body(inputs, r, tile, Floats{c.at(r, j), c.row, spread}); });
    }
  }

  void multiply_few(Floats a, Floats c, Index rows, Index count) const {
    const Floats sums{space.panel(), space.groups, 1};
    if (weight.zeros) sum_groups(a, rows, sums);
    each_tile<2>(c, rows, count, [&](auto inputs, Index r, const Tile& tile, Floats output) {
      multiply_tile<inputs.value>(a.from(r), sums.from(r), tile, output);
    });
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

  // Transposes weight[:count, begin:end], which has at most LANES runs, as 32-bit words of codes. For each
  // `block` columns and each vector of rows from j on, it calls body(number, j, words, scales, zeros).
  template <class Body>
  INLINE void each_transposed_block(Index count, Index begin, Index end, Index block, Body body) const {
    const Index first_group = begin / weight.group, last_group = ceil_div(end, weight.group);
    pack_transposed<Float32>(
        space.spare(), [&](Index i) { return at(i); }, count, bytes_of(begin) / 4,
        bytes_of(round_up(end, RUN)) / 4);
    for (Index j = 0; j < PANEL; j += LANES) {
      Vec scales[LANES], zeros[LANES];
      for (int i = 0; i < LANES; i++) {
        if (begin == 0) prefetch_scales<SECOND_CACHE>(PANEL + j + i);
        each_scale(std::min(j + i, count - 1), first_group, last_group,
                   [&](Index, Vec scale, Vec zero) { scales[i] = scale, zeros[i] = zero; });
      }
      transpose(scales), transpose(zeros);
      for (Index k = 0, number = 0, g = 0; begin + k < end; k += block, number++) {
        g += begin + k >= (first_group + g + 1) * weight.group;
        body(number, j, space.spare() + bytes_of(k) / 4 * PANEL + j, scales[g], zeros[g]);
      }
    }
  }

 private:
  template <Level level>
  INLINE void prefetch_scales(Index row) const {
    const Index start = first_scale(row);
    prefetch<level>(weight.scales + start * scale_size, groups * scale_size);
    if (weight.zeros) prefetch<level>(weight.zeros + start, groups);
  }

  // Calls body(i, scales, zeros) for each vector of a row's groups [begin, end), with 0 past the end.
  // A value is its decoded code less the zero, times the scale.
  template <class Body>
  INLINE void each_scale(Index row, Index begin, Index end, Body body) const {
    const Index start = first_scale(row) + begin, count = end - begin;
    const char* zeros = weight.zeros ? weight.zeros + start : nullptr;
    const auto read_as = [&](auto type) __attribute__((always_inline)) {
      const char* stored = weight.scales + start * type.size;
      const auto step = [&](Index i, auto fetch) __attribute__((always_inline)) {
        body(i, fetch(type, stored) * Codes::UNIT, zeros ? fetch(Signed8{}, zeros) / Codes::UNIT : Vec{});
      };
      Index i = 0;
      for (; i + LANES <= count; i += LANES)
        step(i, [&](auto format, const char* from) { return format.load(from + i * format.size); });
      if (i < count)
        step(i, [&](auto format, const char* from) {
          return load_last<decltype(format)>(from, i, count, start);
        });
    };
    with_scale_type(read_as);
  }

  // Writes a row's scales and zeros to those of a stream in the workspace.
  INLINE void write_scales(Index row, Index stream) const {
    float *scales = space.scales(stream), *zeros = space.zeros(stream);
    each_scale(row, 0, groups,
               [=](Index g, Vec scale, Vec zero) { vec(scales + g) = scale, vec(zeros + g) = zero; });
  }

  // Expands columns [begin, end) of some rows into floats, up to a whole run.
  Stored expanded(Index first_row, Index count, Index begin, Index end, Index row_size) const {
    const Index first_group = begin / weight.group, last_group = ceil_div(end, weight.group);
    float *scales = space.scales(0), *offsets = space.zeros(0);
    for (Index i = 0; i < count; i++) {
      if (begin == 0) prefetch_scales<SECOND_CACHE>(first_row + i + 4);
      each_scale(first_row + i, first_group, last_group, [=](Index g, Vec scale, Vec zero) {
        vec(scales + g) = scale, vec(offsets + g) = zero * scale;
      });
      const char* run = at(first_row + i) + begin / RUN * Codes::BYTES;
      float* to = space.spare() + i * row_size;
      for (Index k = begin, g = 0; k < end; g++) {
        const Vec scale = splat(scales[g]), offset = splat(offsets[g]);
        for (const Index last = std::min(end, (first_group + g + 1) * weight.group); k < last; k += RUN) {
          Vec values[RUN_VECTORS];  // A store between two of them would keep them from sharing work.
          UNROLL for (int v = 0; v < RUN_VECTORS; v++) values[v] = Codes::decode(run, v);
          UNROLL for (int v = 0; v < RUN_VECTORS; v++) vec(to + v * LANES) = values[v] * scale - offset;
          run += Codes::BYTES, to += RUN;
        }
      }
    }
    return {reinterpret_cast<const char*>(space.spare()), row_size * 4};
  }

  void sum_groups(Floats a, Index rows, Floats sums) const {
    for (Index r = 0; r < rows; r++) {
      std::fill_n(sums.at(r), round_up(groups, LANES), 0.0f);
      for (Index g = 0; g < groups; g++) {
        Vec sum{};
        for (Index k = g * weight.group; k < std::min(space.depth, (g + 1) * weight.group); k += LANES)
          sum += vec(a.at(r) + k);
        *sums.at(r, g) = sum_of(sum);
      }
    }
  }

  // Scales and zeros are applied to sums, and not to each code. No input's result depends on the others.
  template <int inputs>
  void multiply_tile(Floats a, Floats group_sums, const Tile& tile, Floats c) const {
    Vec sums[inputs][STREAMS] = {};
    for (Index g = 0; weight.zeros && g < groups; g += LANES) {
      UNROLL for (int j = 0; j < STREAMS; j++) {
        const Vec offsets = vec(space.zeros(j) + g) * vec(space.scales(j) + g);
        UNROLL for (int i = 0; i < inputs; i++) sums[i][j] -= offsets * vec(group_sums.at(i, g));
      }
    }
    const float *scales = space.scales(0), *x = a.data;
    const Index column = space.groups, pace = ceil_div(Codes::BYTES, tile.passes),
                runs_each = weight.group / RUN;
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
    UNROLL for (int i = 0; i < inputs; i++) {
      const Quad products = sums_of(sums[i][0], sums[i][1], sums[i][2], sums[i][3]);
      UNROLL for (int j = 0; j < STREAMS; j++) * c.at(i, j) = products[j];
    }
  }
};

}  // namespace
