// The dtypes and the views of tensors that the bindings and the kernels share.
#pragma once

// Every standard header of the kernels is included here, which is before any target pragma, so that their
// inline functions stay portable.
#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <initializer_list>
#include <memory>
#include <numeric>
#include <type_traits>
#include <utility>
#include <vector>

using Index = int64_t;
using Shape = std::array<Index, 4>;

constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
constexpr Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }

enum class Dtype { float32, bfloat16, float16, uint8, int8, boolean, int32, int64 };

constexpr Index size_of(Dtype dtype) {
  constexpr Index SIZES[] = {4, 2, 2, 1, 1, 1, 4, 8};
  return SIZES[static_cast<int>(dtype)];
}

// Views a contiguous tensor as `count` rows, whose width is its last axis.
struct Rows {
  Dtype dtype;
  char* data;
  Index count, width;

  char* at(Index r) const { return data + r * width * size_of(dtype); }
  Index size() const { return count * width; }
};

// Views a tensor of up to four axes, usually [batch, token, head, channel]. Strides are in bytes.
struct Strided {
  Dtype dtype;
  char* data;
  int axes;
  Shape shape, strides;

  char* at(Index b, Index t, Index h) const {
    return data + b * strides[0] + t * strides[1] + h * strides[2];
  }
};

enum class Code { none, int4, int8, fp4, fp8 };

constexpr Index RUN = 32;  // A kernel takes this many codes at a time.

// Views a contiguous matrix of floats, or the parts of a `QuantizedTensor`.
struct Weight {
  const char* data;
  Dtype dtype;  // This is the scales' dtype if there are codes. Scales in uint8 are E8M0.
  Index rows;
  Code code;
  const char *scales, *zeros;
  Index block_rows, group;
};

// Returns working memory of the calling thread, aligned to a cache line and valid until its next request.
// Ask before a parallel region: an exception cannot leave one.
float* scratch(Index floats);
