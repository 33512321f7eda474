// RMS normalization.
#pragma once

#include "bindings/launch.h"
#include "core/simd.h"
#include "core/threads.h"

namespace {

struct NormArgs : Call {
  Rows input = in.rows("input", FLOATS), weight = in.rows("weight", FLOATS, input.width);
  float epsilon = in.real("epsilon");
  char* output = in.rows("output", input.dtype, input.size()).data;
  int threads = in.threads();
};

template <class T, class W>
void normalize_row(const NormArgs& call, Index r) {
  const Index width = call.input.width;
  const char *input = call.input.data + r * width * T::size, *weight = call.weight.data;
  char* output = call.output + r * width * T::size;
  Vec squares{};
  for (Index i = 0; i < width; i += LANES) squares += load<T>(input, i, width) * load<T>(input, i, width);
  const float scale = 1.0f / std::sqrt(sum_of(squares) / width + call.epsilon);
  for (Index i = 0; i < width; i += LANES)
    store<T>(output, i, width, load<T>(input, i, width) * scale * load<W>(weight, i, width));
}

void normalize(const NormArgs& call) {
  const Index count = call.input.count;
  in_parallel(team_size(call.threads, count * call.input.width), [&](Worker worker) {
    with_types(call.input.dtype, call.weight.dtype, [&](auto type, auto weight_type) {
      for (Index r = worker.begin(count); r < worker.end(count); r++)
        normalize_row<decltype(type), decltype(weight_type)>(call, r);
    });
  });
}

}  // namespace
