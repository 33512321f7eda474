// The causal convolution and the gated delta rule, over a call's tokens and the earlier ones in a ring.
#pragma once

#include "attention/paging.h"
#include "bindings/launch.h"
#include "core/threads.h"
#include "gemm/microkernels.h"

namespace {

struct History {
  Strided recent, ring;

  const char* at(const Paging& paging, const Sequence& sequence, Index position) const {
    if (position >= sequence.first_new) return recent.at(sequence.batch, position + sequence.shift, 0);
    const auto [page, slot] = paging.locate(sequence, position);
    return ring.at(page, slot, 0);
  }
};

// Reads [batch, tokens, 1, channels] and its ring. Without a ring, the tokens stand for the pages.
inline History read_history(Arguments& in, const char* name, const char* ring_name, Dtypes dtypes,
                            Shape least = {}) {
  const Strided recent = in.heads(name, dtypes, least);
  const Strided ring = in.optional().heads(ring_name, recent.dtype, {0, 0, 0, recent.shape[3]});
  return {recent, ring.data ? ring : recent};
}

struct ConvolutionArgs : Call {
  History input = read_history(in, "input", "ring", FLOATS);
  Paging paging{{in}, input.recent.shape, input.ring.shape};
  Dtype dtype = input.recent.dtype;
  Index channels = input.recent.shape[3], taps = in.integer("taps"), dilation = in.integer("dilation");
  Rows weight = in.rows("weight", FLOATS, channels* taps);
  char* output = in.rows("output", dtype, paging.batch* paging.tokens* channels).data;
  int threads = in.threads();
};

// `taps` are by distance: row d weighs the token d steps of the dilation back.
template <class T>
void convolve_token(const ConvolutionArgs& call, const Sequence& sequence, Index position, Floats taps,
                    float* sums) {
  const Index channels = call.channels, reach = std::min(call.taps, position / call.dilation + 1);
  char* output = call.output + token_at(call.paging, sequence, position) * channels * T::size;
  for (Index d = 0; d < reach; d++) {
    const char* input = call.input.at(call.paging, sequence, position - d * call.dilation);
    for (Index i = 0; i < channels; i += LANES)
      vec(sums + i) = (d ? vec(sums + i) : Vec{}) + load<T>(input, i, channels) * vec(taps.at(d, i));
  }
  for (Index i = 0; i < channels; i += LANES) store<T>(output, i, channels, silu(vec(sums + i)));
}

void convolve(const ConvolutionArgs& call) {
  const Index width = round_up(call.channels, 16), size = call.taps * width;
  const int threads = team_size(call.threads, (call.paging.tokens - 1) * size);
  float* stored = scratch(2 * size + threads * width);
  const Floats taps{stored + size, width, 1};
  widen(call.weight.dtype, stored, call.weight.data, call.channels * call.taps);
  for (Index d = 0; d < call.taps; d++) {
    for (Index c = 0; c < call.channels; c++) *taps.at(d, c) = stored[(c + 1) * call.taps - 1 - d];
    std::fill(taps.at(d, call.channels), taps.at(d + 1), 0.0f);
  }
  in_parallel(threads, [&](Worker worker) {
    for (Index r = 0; r < call.paging.sequences; r++) {
      const Sequence sequence = call.paging.sequence(r);
      const Index count = sequence.end - sequence.first_new;
      with_type(call.dtype, [&](auto type) {
        for (Index t = worker.begin(count); t < worker.end(count); t++)
          convolve_token<decltype(type)>(call, sequence, sequence.first_new + t, taps,
                                         stored + 2 * size + worker.id * width);
      });
    }
  });
}

struct Span {
  Index source, target, begin, end;
};

struct DeltaRuleArgs : Call {
  Index heads = in.integer("heads"), key_heads = in.integer("key_heads");
  Index key_size = in.integer("key_size"), value_size = in.integer("value_size");
  History input =
      read_history(in, "input", "ring", FLOATS, {0, 0, 0, 2 * key_heads * key_size + heads * value_size});
  Paging paging{{in}, input.recent.shape, input.ring.shape};
  History gates =
      read_history(in, "gates", "gate_ring", Dtype::float32, {paging.batch, paging.tokens, 0, 2 * heads});
  Dtype dtype = input.recent.dtype;
  char* output = in.rows("output", dtype, paging.batch* paging.tokens * heads * value_size).data;
  float* states = in.optional().array<float>("states", heads * key_size * value_size);  // This is one slot.
  Index passes = in.integer("passes");
  const Span* spans =
      reinterpret_cast<Span*>(in.optional(!states).array<Index>("spans", passes* paging.sequences * 4));
  int threads = in.threads();
};

// Runs one value head of one row. Its state is held as panels of value channels, and a chunk of tokens passes
// over each panel while that lies in the first cache.
class DeltaHead {
 public:
  static constexpr Index CHUNK = 32;

  static Index size(const DeltaRuleArgs& call) {
    const Index keys = round_up(call.key_size, 16), values = round_up(call.value_size, 64);
    return 2 * CHUNK * keys + (CHUNK + call.key_size) * values;
  }

  DeltaHead(const DeltaRuleArgs& call, const Sequence& sequence, Index head, float* memory)
      : call_(call),
        sequence_(sequence),
        head_(head),
        queries_{memory, round_up(call.key_size, 16), 1},
        keys_(queries_.from(CHUNK)),
        values_{keys_.at(CHUNK), round_up(call.value_size, 64), 1},
        state_(values_.at(CHUNK)) {}

  void run(Span span, bool gives_output) {
    const Index size = call_.value_size;
    each_vector(span.source, [&](Vec& own, float* row, Index i) {
      own = span.begin > 0 ? load<Float32>(row, i, size) : Vec{};
    });
    for (Index first = span.begin; first < span.end; first += CHUNK) {
      const Index count = std::min(CHUNK, span.end - first);
      for (Index t = 0; t < count; t++) load_token(t, first + t);
      for (Index column = 0; column < size; column += PANEL) sweep(column, count);
      for (Index t = std::max<Index>(0, sequence_.first_new - first); gives_output && t < count; t++) {
        const Index row = token_at(call_.paging, sequence_, first + t) * call_.heads + head_;
        narrow(call_.dtype, call_.output + row * size * size_of(call_.dtype), values_.at(t), size);
      }
    }
    if (call_.states)
      each_vector(span.target, [&](Vec& own, float* row, Index i) { store<Float32>(row, i, size, own); });
  }

 private:
  // Calls body(a vector of the panels, the row of a stored state that it is part of, its column).
  template <class Body>
  void each_vector(Index slot, Body body) {
    const Index depth = call_.key_size, size = call_.value_size;
    for (Index k = 0; k < depth; k++) {
      float* row = call_.states ? call_.states + ((slot * call_.heads + head_) * depth + k) * size : nullptr;
      for (Index i = 0; i < round_up(size, PANEL); i += LANES)
        body(vec(state_ + (i / PANEL * depth + k) * PANEL + i % PANEL), row, i);
    }
  }

  void load_unit(float* to, const char* from, float length) const {
    widen(call_.dtype, to, from, call_.key_size);
    Vec squares{};
    for (Index i = 0; i < call_.key_size; i += LANES) squares += vec(to + i) * vec(to + i);
    const float scale = length / std::sqrt(sum_of(squares) + 1e-6f);
    for (Index i = 0; i < call_.key_size; i += LANES) vec(to + i) *= scale;
  }

  void load_token(Index t, Index position) {
    const Index element = size_of(call_.dtype), head_bytes = call_.key_size * element;
    const Index all_keys = call_.key_heads * head_bytes, own = head_ / (call_.heads / call_.key_heads);
    const char* input = call_.input.at(call_.paging, sequence_, position);
    load_unit(queries_.at(t), input + own * head_bytes, 1.0f / std::sqrt(static_cast<float>(call_.key_size)));
    load_unit(keys_.at(t), input + all_keys + own * head_bytes, 1.0f);
    std::fill(values_.at(t, call_.value_size), values_.at(t + 1), 0.0f);
    widen(call_.dtype, values_.at(t), input + 2 * all_keys + head_ * call_.value_size * element,
          call_.value_size);
    const char* gates = call_.gates.at(call_.paging, sequence_, position);
    strengths_[t] = read<float>(gates + 4 * head_);
    decays_[t] = exp(splat(read<float>(gates + 4 * (call_.heads + head_))))[0];
  }

  // Replaces values by outputs. One pass writes a token, and reads for its query and for the next key.
  void sweep(Index column, Index count) {
    const Index depth = call_.key_size;
    float* const panel = state_ + column * depth;
    Vec recalled[TILE_VECTORS] = {};
    for (Index k = 0; k < depth; k++) {
      UNROLL for (int v = 0; v < TILE_VECTORS; v++) recalled[v] +=
          *keys_.at(0, k) * vec(panel + k * PANEL + v * LANES);
    }
    for (Index t = 0; t < count; t++) {
      const float *query = queries_.at(t), *key = keys_.at(t), *next = keys_.at(std::min(t + 1, count - 1));
      float* const values = values_.at(t, column);
      const float decay = decays_[t];
      Vec written[TILE_VECTORS], output[TILE_VECTORS] = {};
      UNROLL for (int v = 0; v < TILE_VECTORS; v++) {
        written[v] = (vec(values + v * LANES) - recalled[v] * decay) * strengths_[t];
        recalled[v] = Vec{};
      }
      for (Index k = 0; k < depth; k++) {
        const Vec by_key = splat(key[k]), by_query = splat(query[k]), by_next = splat(next[k]);
        UNROLL for (int v = 0; v < TILE_VECTORS; v++) {
          const Vec cell = vec(panel + k * PANEL + v * LANES) * decay + by_key * written[v];
          vec(panel + k * PANEL + v * LANES) = cell;
          output[v] += by_query * cell;
          recalled[v] += by_next * cell;
        }
      }
      UNROLL for (int v = 0; v < TILE_VECTORS; v++) vec(values + v * LANES) = output[v];
    }
  }

  const DeltaRuleArgs& call_;
  const Sequence& sequence_;
  const Index head_;
  const Floats queries_, keys_, values_;
  float* const state_;
  float strengths_[CHUNK], decays_[CHUNK];
};

void recur(const DeltaRuleArgs& call) {
  const Index rows = call.paging.sequences, tasks = call.passes * rows * call.heads;
  const int threads = team_size(call.threads, tasks * call.paging.tokens * call.key_size * call.value_size);
  float* memory = scratch(threads * DeltaHead::size(call));
  Queue queue;
  in_parallel(threads, [&](Worker worker) {
    for (Index task; (task = queue.take()) < tasks;) {
      const Index number = task / call.heads;
      const Sequence sequence = call.paging.sequence(number % rows);
      DeltaHead head(call, sequence, task % call.heads, memory + worker.id * DeltaHead::size(call));
      head.run(call.spans ? call.spans[number] : Span{0, 0, 0, sequence.end}, number < rows);
    }
  });
}

}  // namespace
