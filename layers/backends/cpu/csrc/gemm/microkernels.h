// The two matrix products that attention and the linear layer are made of.
#pragma once

#include "core/simd.h"

namespace {

constexpr int TILE_ROWS = 6;
constexpr int TILE_VECTORS = REGISTERS / 8;
constexpr Index PANEL = TILE_VECTORS * LANES;
// A core reads memory a third faster from three or four places at once than from one, if each is a long
// run. So the columns of a tile lie far apart, and each is fetched this many bytes ahead. Several passes
// over a row fetch the next one between them, so that memory is busy throughout.
constexpr Index stream_lead(Index passes, Index row_bytes) {
  return std::max<Index>(512, passes > 1 ? row_bytes : 0);
}

// Views a float matrix in scratch memory, with strides in elements.
struct Floats {
  float* data;
  Index row, column;

  float* at(Index r, Index c = 0) const { return data + r * row + c * column; }
  Floats from(Index r, Index c = 0) const { return {at(r, c), row, column}; }
};

// The second cache can wait for more lines at once, and has room for what is needed only much later.
enum Level { SECOND_CACHE = 2, FIRST_CACHE = 3 };

template <Level level = SECOND_CACHE>
INLINE void prefetch(const char* from, Index bytes = 1) {
  for (Index line = 0; line < bytes; line += 64) __builtin_prefetch(from + line, 0, level);
}

// Prefetches a line of a long run that is needed soon. The run comes from memory in two stages.
INLINE void prefetch_run(const char* line) { prefetch(line + 2048), prefetch<FIRST_CACHE>(line); }

// Views rows of adjacent elements of some dtype, `stride` bytes apart.
struct Stored {
  const char* data;
  Index stride;

  const char* at(Index r) const { return data + r * stride; }
  Stored from(Index r, Index bytes = 0) const { return {at(r) + bytes, stride}; }
};

// Views rows that each have an address of their own. The list goes on for LISTED_AHEAD rows, to prefetch by.
constexpr Index LISTED_AHEAD = 96;

struct Listed {
  const char* const* rows;
  Index offset = 0;

  const char* at(Index r) const { return rows[r] + offset; }
  Listed from(Index r, Index bytes = 0) const { return {rows + r, offset + bytes}; }
};

template <class Right>
constexpr bool is_listed = std::is_same_v<Right, Listed>;

inline Stored panel_at(const float* data) { return {reinterpret_cast<const char*>(data), PANEL * 4}; }

// Calls body(constant) with min(count, most) known at compile time.
template <int most, class Body>
INLINE void with_count(Index count, Body body) {
  if constexpr (most > 1) {
    if (count < most) return with_count<most - 1>(count, body);
  }
  body(std::integral_constant<int, most>{});
}

// A type whose lanes hold several numbers overloads this.
template <class T>
INLINE Vec multiply_add(T, Vec sums, Vec a, Vec b) {
  return sums + a * b;
}

template <class T, int rows, int vectors, class Right>
void multiply_tile(Floats a, Right b, Floats c, Index depth, bool accumulate) {
  Vec sums[rows][vectors];
  UNROLL for (int r = 0; r < rows; r++) {
    UNROLL for (int v = 0; v < vectors; v++) sums[r][v] = accumulate ? vec(c.at(r) + v * LANES) : Vec{};
  }
  for (Index k = 0; k < depth; k++) {
    // Evenly paced: a burst of fetches would stall the products.
    if constexpr (is_listed<Right>) prefetch(b.at(k + LISTED_AHEAD), vectors * LANES * T::size);
    const auto right_at = [&](int v) { return load_among<T, vectors>(b.at(k), v); };
    // The shorter side stays in registers.
    if constexpr (rows < vectors) {
      Vec left[rows];
      UNROLL for (int r = 0; r < rows; r++) left[r] = splat(*a.at(r, k));
      UNROLL for (int v = 0; v < vectors; v++) {
        const Vec right = in_register(right_at(v));
        UNROLL for (int r = 0; r < rows; r++) sums[r][v] = multiply_add(T{}, sums[r][v], left[r], right);
      }
    } else {
      Vec right[vectors];
      UNROLL for (int v = 0; v < vectors; v++) right[v] = right_at(v);
      UNROLL for (int r = 0; r < rows; r++) {
        const Vec left = splat(*a.at(r, k));
        UNROLL for (int v = 0; v < vectors; v++) sums[r][v] = multiply_add(T{}, sums[r][v], left, right[v]);
      }
    }
  }
  UNROLL for (int r = 0; r < rows; r++) {
    UNROLL for (int v = 0; v < vectors; v++) vec(c.at(r) + v * LANES) = sums[r][v];
  }
}

// c[rows, vectors * LANES] (+)= a[rows, depth] @ b[depth, vectors * LANES]
template <class T, int vectors = TILE_VECTORS, class Right>
void multiply(Floats a, Right b, Floats c, Index rows, Index depth, bool accumulate) {
  constexpr int MOST_ROWS = vectors > TILE_VECTORS ? TILE_ROWS / 2 : TILE_ROWS;
  for (Index r = 0; r < rows; r += MOST_ROWS) {
    with_count<MOST_ROWS>(rows - r, [&](auto count) {
      multiply_tile<T, count.value, vectors>(a.from(r), b, c.from(r), depth, accumulate);
    });
  }
}

// c[rows, width] += a[rows, depth] @ b[depth, width], for few rows, reading b once as it lies.
template <class T, class Right>
void add_products(Floats a, Right b, Floats c, Index rows, Index depth, Index width) {
  // While some rows of b are swept, the next are fetched, by the tile if they are listed. Few stay in the
  // first cache, but with a tall `a` it matters more to load and store the sums seldom.
  const bool tall = rows > TILE_ROWS;
  const Index most = tall ? LISTED_AHEAD : 32;
  for (Index first = 0; first < depth; first += most) {
    const Index count = std::min(most, depth - first);
    Index i = 0, fetched = 0;
    const auto sweep = [&](auto vectors) {
      for (; i + vectors * LANES <= width; i += vectors * LANES) {
        for (; !is_listed<Right> && fetched * width < count * (i + vectors * LANES); fetched++) {
          const char* next = b.at(first + most + fetched);
          tall ? prefetch(next, width * T::size) : prefetch<FIRST_CACHE>(next, width * T::size);
        }
        multiply<T, vectors.value>(a.from(0, first), b.from(first, i * T::size), c.from(0, i), rows, count,
                                   true);
      }
    };
    if (rows <= TILE_ROWS / 2) sweep(std::integral_constant<int, 2 * TILE_VECTORS>{});
    sweep(std::integral_constant<int, TILE_VECTORS>{});
    sweep(std::integral_constant<int, 1>{});
    for (Index k = first; i < width && k < first + count; k++) {
      const Vec tail = load<T>(b.at(k), i, width);
      for (Index r = 0; r < rows; r++) vec(c.at(r, i)) += tail * *a.at(r, k);
    }
  }
}

// `read_ahead()` is called for each cache line of the depth. A product's terms are summed in one order,
// whatever the tile.
template <class T, int rows, int columns, class ReadAhead>
INLINE void dot_tile(Floats a, const char* const (&stored)[columns], Floats c, Index depth,
                     ReadAhead read_ahead) {
  Vec sums[rows][columns] = {};
  const auto add = [&](Index k, auto fetch) __attribute__((always_inline)) {
    // The shorter side stays in registers.
    if constexpr (rows <= columns) {
      Vec left[rows];
      UNROLL for (int r = 0; r < rows; r++) left[r] = in_register(vec(a.at(r) + k));
      UNROLL for (int j = 0; j < columns; j++) {
        const Vec right = in_register(fetch(j));
        UNROLL for (int r = 0; r < rows; r++) sums[r][j] += left[r] * right;
      }
    } else {
      Vec right[columns];
      UNROLL for (int j = 0; j < columns; j++) right[j] = in_register(fetch(j));
      UNROLL for (int r = 0; r < rows; r++) {
        const Vec left = in_register(vec(a.at(r) + k));
        UNROLL for (int j = 0; j < columns; j++) sums[r][j] += left * right[j];
      }
    }
  };
  Index k = 0;
  for (constexpr Index LINE = 64 / T::size; k + LINE <= depth; k += LINE) {
    read_ahead();
    UNROLL for (int v = 0; v < LINE / LANES; v++) {
      add(k + v * LANES, [&](int j) __attribute__((always_inline)) {
        return load_among<T, LINE / LANES>(stored[j] + k * T::size, v);
      });
    }
  }
  for (; k < depth; k += LANES) {
    Vec tails[columns];
    for (int j = 0; j < columns; j++) tails[j] = load<T>(stored[j], k, depth);
    add(k, [&](int j) __attribute__((always_inline)) { return tails[j]; });
  }
  UNROLL for (int r = 0; r < rows; r++) {
    const Quad products = sums_of(sums[r][0], sums[r][1], sums[r][2], sums[r][3 % columns]);
    UNROLL for (int j = 0; j < columns; j++) * c.at(r, j) = products[j];
  }
}

template <class T, int MOST_ROWS, int STREAMS, class Right>
void dot_tiles(Floats a, Right b, Floats c, Index rows, Index columns, Index depth) {
  const Index passes = ceil_div(rows, MOST_ROWS), spread = ceil_div(columns, STREAMS);
  constexpr bool listed = is_listed<Right>;
  const Index pace = ceil_div(64, passes);
  for (Index j = 0; j < spread; j++) {
    const char *stored[STREAMS], *upcoming[STREAMS];
    UNROLL for (int i = 0; i < STREAMS; i++) {
      const Index column = std::min(j + i * spread, columns - 1);
      stored[i] = b.at(column), upcoming[i] = listed ? b.at(column + LISTED_AHEAD) : stored[i];
    }
    Index ahead = listed ? 0 : stream_lead(passes, depth * T::size);
    const auto read_ahead = [&]() __attribute__((always_inline)) {
      UNROLL for (const char* row : upcoming) listed ? prefetch(row + ahead) : prefetch_run(row + ahead);
      ahead += pace;
    };
    for (Index r = 0; r < rows; r += MOST_ROWS) {
      with_count<MOST_ROWS>(rows - r, [&](auto count) __attribute__((always_inline)) {
        dot_tile<T, count.value>(a.from(r), stored, {c.at(r, j), c.row, spread}, depth, read_ahead);
      });
    }
  }
}

// c[rows, columns] = a[rows, depth] @ b[columns, depth].T, for few rows, reading b once as it lies.
// The rows of `a` are padded with zeros to whole vectors, and those of `c` have room for three more.
template <class T, class Right>
void dot_products(Floats a, Right b, Floats c, Index rows, Index columns, Index depth) {
  if constexpr (REGISTERS == 32) {
    dot_tiles<T, 4, 4>(a, b, c, rows, columns, depth);
  } else if (ceil_div(rows, 4) < ceil_div(rows, 3)) {  // twelve sums fit, and each pass converts b anew
    dot_tiles<T, 4, 3>(a, b, c, rows, columns, depth);
  } else {
    dot_tiles<T, 3, 4>(a, b, c, rows, columns, depth);
  }
}

// Writes b[count, begin:end].T as a float panel [end - begin, PANEL], padded with zeros both ways.
// `row_at(i)` is the address of row i.
template <class T, class RowAt>
void pack_transposed(float* panel, RowAt row_at, Index count, Index begin, Index end) {
  for (Index first = 0; first < PANEL; first += LANES) {
    const char* rows[LANES];
    for (int i = 0; i < LANES; i++) rows[i] = first + i < count ? row_at(first + i) : nullptr;
    for (Index k = begin; k < end; k += LANES) {
      Vec block[LANES];
      if (first + LANES <= count && k + LANES <= end) {
        UNROLL for (int i = 0; i < LANES; i++) block[i] = T::load(rows[i] + k * T::size);
      } else {
        for (int i = 0; i < LANES; i++) block[i] = rows[i] ? load<T>(rows[i], k, end) : Vec{};
      }
      transpose(block);
      UNROLL for (int i = 0; i < LANES; i++) vec(panel + (k - begin + i) * PANEL + first) = block[i];
    }
  }
}

}  // namespace
