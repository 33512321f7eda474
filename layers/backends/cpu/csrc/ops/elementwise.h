// The small steps between the other kernels, so that a replayed step need not return to PyTorch. A value has
// the same bits wherever it lies in a tensor.
#pragma once

#include "bindings/launch.h"
#include "core/simd.h"
#include "core/threads.h"

namespace {

enum class Operation { copy, add, multiply, sigmoid, silu, softplus };

inline Vec softplus(Vec x) {
  const Vec small = exp(-larger(x, -x));
  for (int i = 0; i < LANES; i++) x[i] = std::max(x[i], 0.0f) + std::log1p(small[i]);
  return x;
}

// The inputs may repeat along any axis, so that one value may stand for all the channels.
struct ElementwiseArgs : Call {
  Operation operation{in.choice("operation", {"copy", "add", "multiply", "sigmoid", "silu", "softplus"})};
  Strided output = in.heads("output", FLOATS);
  Strided first = read_input("first", FLOATS), second = read_input("second", first.dtype);
  int threads = in.threads();

  Strided read_input(const char* name, Dtypes dtypes) const {
    const Strided input = in.strided(name, dtypes);
    in.require(input.shape == output.shape && input.strides[3] <= size_of(input.dtype),
               "an input must have the output's shape, and adjacent or repeated channels");
    return input;
  }
};

template <class T, class Output>
void combine_channels(const ElementwiseArgs& call, const char* first, const char* second, char* output) {
  const Index count = call.output.shape[3];
  const auto fetch = [&](const char* from, const Strided& input, Index i) {
    return input.strides[3] == 0 ? splat(load<T>(from, 0, 1)[0]) : load<T>(from, i, count);
  };
  for (Index i = 0; i < count; i += LANES) {
    Vec x = fetch(first, call.first, i);
    if (call.operation == Operation::add) x += fetch(second, call.second, i);
    if (call.operation == Operation::multiply) x *= fetch(second, call.second, i);
    if (call.operation == Operation::sigmoid) x = sigmoid(x);
    if (call.operation == Operation::silu) x = silu(x);
    if (call.operation == Operation::softplus) x = softplus(x);
    store<Output>(output, i, count, x);
  }
}

void combine(const ElementwiseArgs& call) {
  const Shape shape = call.output.shape;
  const Index rows = shape[0] * shape[1] * shape[2];
  in_parallel(team_size(call.threads, rows * shape[3]), [&](Worker worker) {
    with_types(call.first.dtype, call.output.dtype, [&](auto type, auto output_type) {
      for (Index r = worker.begin(rows); r < worker.end(rows); r++) {
        const Index b = r / shape[2] / shape[1], t = r / shape[2] % shape[1], h = r % shape[2];
        combine_channels<decltype(type), decltype(output_type)>(
            call, call.first.at(b, t, h), call.second.at(b, t, h), call.output.at(b, t, h));
      }
    });
  });
}

}  // namespace
