// The gradients of the causal convolution without a cache.
#pragma once

#include "ops/gated_delta.h"

namespace {

struct ConvolutionBackwardArgs : Call {
  Strided input = in.heads("input", FLOATS);
  Index batch = input.shape[0], tokens = input.shape[1], channels = input.shape[3];
  Index taps = in.integer("taps"), dilation = in.integer("dilation");
  const float* weight = in.array<float>("weight", taps* channels);  // [taps, channels], by distance
  const Index* offsets = in.optional().array<Index>("offsets", batch* tokens);
  Strided d_output = in.heads("d_output", input.dtype, input.shape);
  Strided d_input = in.heads("d_input", input.dtype, input.shape);
  float* d_weight = in.array<float>("d_weight", taps* channels);
  int threads = in.threads();
};

// A task takes this many channels of every token, so that no two threads add to one weight's gradient.
constexpr Index CONVOLVED = 512;

// `memory` has a row for the sums, two for each tap, and one for each of the `span` latest tokens, whose
// gradients are still being added to.
template <class T>
void convolve_channels_backward(const ConvolutionBackwardArgs& call, Index first, Index span, Floats memory) {
  const Index count = std::min(CONVOLVED, call.channels - first), skip = first * T::size;
  const Floats taps = memory.from(1), d_taps = taps.from(call.taps), pending = d_taps.from(call.taps);
  float* const sums = memory.data;
  std::fill(d_taps.data, pending.at(span), 0.0f);
  for (Index d = 0; d < call.taps; d++)
    widen<Float32>(taps.at(d), reinterpret_cast<const char*>(call.weight + d * call.channels + first), count);
  for (Index b = 0; b < call.batch; b++) {
    for (Index t = call.tokens - 1; t >= 0; t--) {
      const Index reach = taps_in_reach(call.taps, call.dilation, t, call.offsets, b * call.tokens + t);
      prefetch(call.input.at(b, std::max<Index>(0, t - span - 1), 0) + skip, count * T::size);
      prefetch(call.d_output.at(b, std::max<Index>(0, t - 2), 0) + skip, count * T::size);
      for (Index d = 0; d < reach; d++) {
        const char* input = call.input.at(b, t - d * call.dilation, 0) + skip;
        for (Index i = 0; i < count; i += LANES)
          vec(sums + i) = (d ? vec(sums + i) : Vec{}) + load<T>(input, i, count) * vec(taps.at(d, i));
      }
      const char* d_output = call.d_output.at(b, t, 0) + skip;
      for (Index i = 0; i < count; i += LANES) {
        const Vec sum = vec(sums + i), gate = sigmoid(sum);
        vec(sums + i) = load<T>(d_output, i, count) * gate * (1.0f + sum * (1.0f - gate));
      }
      for (Index d = 0; d < reach; d++) {
        const char* input = call.input.at(b, t - d * call.dilation, 0) + skip;
        float* const d_input = pending.at((t - d * call.dilation) % span);
        for (Index i = 0; i < count; i += LANES) {
          vec(d_taps.at(d, i)) += vec(sums + i) * load<T>(input, i, count);
          vec(d_input + i) += vec(sums + i) * vec(taps.at(d, i));
        }
      }
      float* const done = pending.at(t % span);
      char* const d_input = call.d_input.at(b, t, 0) + skip;
      for (Index i = 0; i < count; i += LANES)
        store<T>(d_input, i, count, vec(done + i)), vec(done + i) = Vec{};
    }
  }
  for (Index d = 0; d < call.taps; d++)
    std::memcpy(call.d_weight + d * call.channels + first, d_taps.at(d), count * 4);
}

void convolve_backward(const ConvolutionBackwardArgs& call) {
  const Index span =
      (taps_in_reach(call.taps, call.dilation, call.tokens - 1, nullptr, 0) - 1) * call.dilation + 1;
  const Index row = CONVOLVED + 16, size = (1 + 2 * call.taps + span) * row;
  const int threads = team_size(call.threads, call.batch * call.tokens * call.channels);
  float* memory = scratch(threads * size);
  Queue queue;
  in_parallel(threads, [&](Worker worker) {
    with_type(call.input.dtype, [&](auto type) {
      for (Index first; (first = queue.take() * CONVOLVED) < call.channels;)
        convolve_channels_backward<decltype(type)>(call, first, span, {memory + worker.id * size, row, 1});
    });
  });
}

}  // namespace
