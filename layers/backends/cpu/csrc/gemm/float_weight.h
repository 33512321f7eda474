// Products with the rows of a weight, whether it holds floats or codes. The arithmetic is float32.
#pragma once

#include "gemm/microkernels.h"
#include "gemm/quantized_weight.h"
#include "gemm/workspace.h"

namespace {

// Multiplies by the rows of a weight of floats from `first` on.
template <class T>
struct FloatWeight {
  const Weight& weight;
  Index first;
  const Workspace& space;
  const Stored stored{weight.data + first * space.depth * T::size, space.depth * T::size};

  static constexpr Index bytes_of(Index columns) { return columns * T::size; }
  const char* at(Index row) const { return stored.at(row); }

  // c[rows, count] = a[rows, depth] @ weight[:count].T
  void multiply_few(Floats a, Floats c, Index rows, Index count) const {
    dot_products<T>(a, stored, c, rows, count, space.depth);
  }

  // Makes the panel of weight[:count, begin:end].T
  void pack(Index count, Index begin, Index end) const {
    pack_transposed<T>(space.panel(), [&](Index i) { return stored.at(i); }, count, begin, end);
  }

  // c[rows, depth] += a[rows, count] @ weight[:count]
  void add_rows(Floats a, Floats c, Index rows, Index count) const {
    add_products<T>(a, stored, c, rows, count, space.depth);
  }
};

template <class Body>
INLINE void with_rows(const Weight& weight, Index first, const Workspace& space, Body body) {
  if (weight.code == Code::none)
    return with_type(weight.dtype,
                     [&](auto type) { body(FloatWeight<decltype(type)>{weight, first, space}); });
  with_code(weight.code, [&](auto codes) { body(QuantizedWeight<decltype(codes)>{weight, first, space}); });
}

}  // namespace
