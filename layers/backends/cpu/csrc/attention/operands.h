// The two forms in which attention holds the operands of its many-row products: float32, and bfloat16.
//
// Either form is a matrix of 32-bit words, and the sums are float32. A word holds PER_WORD numbers that
// follow each other along the depth of the product, which runs along a matrix's rows or across them.
#pragma once

#include "core/bfloat16.h"
#include "gemm/microkernels.h"

namespace {

struct FloatOperands {
  using Word = Float32;
  static constexpr int PER_WORD = 1;

  static constexpr Index words(Index count) { return count; }
  static INLINE Vec weight(Vec exponent) { return exp(exponent); }
  static INLINE Vec join(const Vec (&numbers)[PER_WORD]) { return numbers[0]; }

  // These read `rows` rows of `width` elements of T, where `row_at(r)` is the address of row r.
  template <class T, class RowAt>
  static void load_along(Floats to, RowAt row_at, Index rows, Index width) {
    for (Index r = 0; r < rows; r++) widen<T>(to.at(r), row_at(r), width);
  }
  template <class T, class RowAt>
  static void load_across(Floats to, RowAt row_at, Index rows, Index width) {
    load_along<T>(to, row_at, rows, width);
  }
  template <class T, class RowAt>
  static void load_panel(float* panel, RowAt row_at, Index rows, Index width) {
    pack_transposed<T>(panel, row_at, rows, 0, width);
  }

  // Turns floats into words along the rows, in place.
  static void round_along(Floats, Index /*rows*/, Index /*width*/) {}
  // Returns words along the rows as words across them. Those may be written to `spare`.
  static Floats across(Floats along, Index /*rows*/, Index /*width*/, Floats /*spare*/) { return along; }
};

#ifdef HAS_BFLOAT16_DOTS
// The products of stored numbers are exact. The softmax's weights and their gradients are rounded, as in
// SDPA. An odd depth is padded with zeros on both sides, since zero times a leftover NaN would not vanish.
struct BFloat16Operands {
  using Word = BFloat16Pairs;
  static constexpr int PER_WORD = 2;

  static constexpr Index words(Index count) { return ceil_div(count, 2); }
  static INLINE Vec weight(Vec exponent) { return coarse_exp(exponent); }
  static INLINE Vec join(const Vec (&numbers)[PER_WORD]) {
    const Vec rounded = round_to_pairs(numbers[0], numbers[1]);
    return zip_pairs(rounded, rounded, 0, LANES);
  }

  template <class T, class RowAt>
  static void load_along(Floats to, RowAt row_at, Index rows, Index width) {
    for (Index r = 0; r < rows; r++) {
      const char* row = row_at(r);
      for (Index i = 0; i < width; i += 2 * LANES) vec(to.at(r) + i / 2) = load_pairs(row, i, width);
    }
  }

  template <class T, class RowAt>
  static void load_across(Floats to, RowAt row_at, Index rows, Index width) {
    for (Index r = 0; r < rows; r += 2) {
      const char *first = row_at(r), *second = r + 1 < rows ? row_at(r + 1) : nullptr;
      float* words = to.at(r / 2);
      for (Index i = 0; i < width; i += 2 * LANES) {
        const Vec a = load_pairs(first, i, width), b = second ? load_pairs(second, i, width) : Vec{};
        vec(words + i) = zip_pairs(a, b, 0, 2 * LANES);
        if (i + LANES < width) vec(words + i + LANES) = zip_pairs(a, b, LANES, 3 * LANES);
      }
    }
  }

  template <class T, class RowAt>
  static void load_panel(float* panel, RowAt row_at, Index rows, Index width) {
    pack_transposed<Float32>(panel, row_at, rows, 0, width / 2);
    for (Index r = 0; width % 2 && r < PANEL; r++)
      write<uint32_t>(panel + width / 2 * PANEL + r,
                      r < rows ? read<uint16_t>(row_at(r) + 2 * (width - 1)) : 0);
  }

  static void round_along(Floats x, Index rows, Index width) {
    for (Index r = 0; r < rows; r++) {
      float* row = x.at(r);
      for (Index i = 0; i < width; i += 2 * LANES)
        vec(row + i / 2) = round_to_pairs(vec(row + i), vec(row + i + LANES));
      if (width % 2) write<uint16_t>(reinterpret_cast<char*>(row) + 2 * width, 0);
    }
  }

  static Floats across(Floats along, Index rows, Index width, Floats spare) {
    load_across<BFloat16>(spare, [&](Index r) { return reinterpret_cast<char*>(along.at(r)); }, rows, width);
    return spare;
  }
};
#endif

}  // namespace
