// Chooses the arithmetic of a product with a weight, and multiplies by a strip of its rows in that way.
//
// Up to FEW_ROWS the choice does not depend on the number of rows, and neither do a row's bits.
#pragma once

#include "gemm/float_weight.h"
#include "gemm/int16_products.h"
#include "gemm/int8_products.h"

namespace {

// Rounding a weight to int16 pays from this many rows on.
#ifdef HAS_INTEGER_DOTS
constexpr Index ROWS_TO_ROUND_WEIGHTS = 32;
#else
constexpr Index ROWS_TO_ROUND_WEIGHTS = 64;
#endif

// Inputs are rounded no more than a quantized weight's own error hides. Floats are rounded only on request.
inline Form form_for(const Weight& weight, Index rows, bool round_floats) {
#ifdef HAS_QUAD_PRODUCTS
  if (weight.code == Code::int4 || weight.code == Code::fp4) return AS_INT8;
#endif
#ifdef HAS_PAIR_PRODUCTS
  if (weight.code == Code::int8 && (rows > FEW_ROWS || !weight.zeros)) return AS_INT16;
  if ((round_floats || weight.code != Code::none) && rows >= ROWS_TO_ROUND_WEIGHTS) return AS_INT16;
#elif defined(HAS_SPLIT_PRODUCTS)
  // A code less its zero has nine bits. Split as well, it would multiply no faster than a float.
  if (weight.code == Code::int8 && !weight.zeros) return AS_INT16;
#endif
  return AS_FLOATS;
}

template <class Strip>
void multiply_floats(const Strip& strip, const Inputs& inputs, Floats c, Index count) {
  if (inputs.rows <= FEW_ROWS) return strip.multiply_few(inputs.floats(), c, inputs.rows, count);
  for (Index k = 0; k < inputs.depth; k += DEPTH_CHUNK) {
    const Index end = std::min(inputs.depth, k + DEPTH_CHUNK);
    strip.pack(count, k, end);
    multiply<Float32>(inputs.floats().from(0, k), panel_at(strip.space.panel()), c, inputs.rows, end - k,
                      k > 0);
  }
}

// c[rows, count] = inputs @ weight[first:first + count].T. With many rows, those of c are PANEL apart.
inline void multiply_strip(const Weight& weight, Index first, Index count, const Inputs& inputs, Form form,
                           const Workspace& space, Floats c) {
  with_rows(weight, first, space, [&](const auto& strip) {
#ifdef HAS_QUAD_PRODUCTS
    if constexpr (std::decay_t<decltype(strip)>::bytes_of(RUN) < RUN) {
      if (inputs.rows <= FEW_ROWS) return multiply_few_int8(strip, inputs.int8(), c, count);
      return multiply_many_int8(strip, inputs.int8(), c.data, count);
    } else
#endif
    {
#if defined(HAS_PAIR_PRODUCTS) || defined(HAS_SPLIT_PRODUCTS)
      if constexpr (std::is_same_v<decltype(strip), const QuantizedWeight<Int8>&>) {
        if (form == AS_INT16 && inputs.rows <= FEW_ROWS)
          return multiply_few_int16(strip, inputs.int16(), c, count);
        if (form == AS_INT16) return multiply_many_int16(strip, inputs.int16(), c.data, count);
      }
#endif
#ifdef HAS_PAIR_PRODUCTS
      if (form == AS_INT16) return multiply_many_int16(strip, inputs.int16(), c.data, count);
#endif
      multiply_floats(strip, inputs, c, count);
    }
  });
}

}  // namespace
