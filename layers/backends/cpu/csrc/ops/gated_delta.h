// The causal convolution and the gated delta rule, over a call's tokens and the earlier ones in a ring.
#pragma once

#include "attention/paging.h"
#include "bindings/launch.h"
#include "core/threads.h"
#include "gemm/microkernels.h"
#include "ops/delta_head.h"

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
  const Index* offsets = in.optional().array<Index>("offsets", paging.batch* paging.tokens);
  char* output = in.rows("output", dtype, paging.batch* paging.tokens* channels).data;
  int threads = in.threads();
};

// Counts the taps that lie within a token's row and document. Any offset is safe.
inline Index taps_in_reach(Index taps, Index dilation, Index position, const Index* offsets, Index token) {
  return std::min(taps, (offsets ? std::clamp<Index>(offsets[token], 0, position) : position) / dilation + 1);
}

// `taps` are by distance: row d weighs the token d steps of the dilation back.
template <class T>
void convolve_token(const ConvolutionArgs& call, const Sequence& sequence, Index position, Floats taps,
                    float* sums) {
  const Index channels = call.channels, token = token_at(call.paging, sequence, position);
  const Index reach = taps_in_reach(call.taps, call.dilation, position, call.offsets, token);
  char* output = call.output + token * channels * T::size;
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
  float* states = in.array<float>("states", heads * key_size * value_size);  // This is one slot.
  Index passes = in.integer("passes");
  const Span* spans = reinterpret_cast<Span*>(in.array<Index>("spans", passes* paging.sequences * 4));
  int threads = in.threads();
  DeltaRule rule{dtype, key_size, value_size, 1.0f / std::sqrt(static_cast<float>(key_size)), true};

  DeltaToken token(const Sequence& sequence, Index position, Index head) const {
    const Index element = size_of(dtype), head_bytes = key_size * element, all_keys = key_heads * head_bytes;
    const char *channels = input.at(paging, sequence, position), *own = gates.at(paging, sequence, position);
    const char* query = channels + head / (heads / key_heads) * head_bytes;
    return {query, query + all_keys, channels + 2 * all_keys + head * value_size * element,
            read<float>(own + 4 * head), read<float>(own + 4 * (heads + head))};
  }
};

void recur(const DeltaRuleArgs& call) {
  const Index rows = call.paging.sequences, tasks = call.passes * rows * call.heads;
  const Index cells = call.key_size * call.value_size, size = DeltaHead::size(call.rule);
  const int threads = team_size(call.threads, tasks * call.paging.tokens * cells);
  float* memory = scratch(threads * size);
  Queue queue;
  in_parallel(threads, [&](Worker worker) {
    for (Index task; (task = queue.take()) < tasks;) {
      const Index number = task / call.heads, h = task % call.heads;
      const Sequence sequence = call.paging.sequence(number % rows);
      const Span span = call.spans[number];
      const auto output_at = [&](Index position) -> char* {
        if (number >= rows || position < sequence.first_new) return nullptr;
        const Index row = token_at(call.paging, sequence, position) * call.heads + h;
        return call.output + row * call.value_size * size_of(call.dtype);
      };
      DeltaHead head(call.rule, memory + worker.id * size);
      head.load_state(span.begin > 0 ? call.states + (span.source * call.heads + h) * cells : nullptr);
      head.run(
          span.begin, span.end, [&](Index position) { return call.token(sequence, position, h); }, output_at);
      head.store_state(call.states + (span.target * call.heads + h) * cells);
    }
  });
}

// The operands of the rule without a cache: [batch, tokens, heads, channels], and one gate a value head.
struct DeltaOperands : Call {
  Strided query = in.heads("query", FLOATS), key = in.heads("key", query.dtype, query.shape);
  Index batch = query.shape[0], tokens = query.shape[1], key_heads = query.shape[2];
  Strided value = in.heads("value", query.dtype, {batch, tokens, key_heads});
  Index heads = read_heads(), rows = batch * tokens * heads, cells = query.shape[3] * value.shape[3];
  const float *strength = in.array<float>("strength", rows), *log_decay = in.array<float>("log_decay", rows);
  const float* initial = in.optional().array<float>("state", batch * heads * cells);
  DeltaRule rule{query.dtype, query.shape[3], value.shape[3], in.real("scale"), in.flag("unit_length")};

  Index read_heads() const {
    in.require(value.shape[2] % key_heads == 0, "the key heads must divide the value heads");
    return value.shape[2];
  }

  // A task is one value head of one batch row.
  Index row(Index task, Index t) const { return (task / heads * tokens + t) * heads + task % heads; }

  DeltaToken token(Index task, Index t) const {
    const Index b = task / heads, h = task % heads, own = h / (heads / key_heads), at = row(task, t);
    return {query.at(b, t, own), key.at(b, t, own), value.at(b, t, h), read<float>(strength + at),
            read<float>(log_decay + at)};
  }
};

struct PlainDeltaRuleArgs : DeltaOperands {
  explicit PlainDeltaRuleArgs(Call call) : DeltaOperands{call} {}
  char* output = in.rows("output", rule.dtype, rows* rule.value_size).data;
  float* last = in.array<float>("last_state", batch * heads * cells);
  int threads = in.threads();
};

void recur_plain(const PlainDeltaRuleArgs& call) {
  const Index tasks = call.batch * call.heads, size = DeltaHead::size(call.rule);
  const Index row_bytes = call.rule.value_size * size_of(call.rule.dtype);
  const int threads = team_size(call.threads, call.rows * call.cells);
  float* memory = scratch(threads * size);
  Queue queue;
  in_parallel(threads, [&](Worker worker) {
    for (Index task; (task = queue.take()) < tasks;) {
      DeltaHead head(call.rule, memory + worker.id * size);
      head.load_state(call.initial ? call.initial + task * call.cells : nullptr);
      head.run(
          0, call.tokens, [&](Index t) { return call.token(task, t); },
          [&](Index t) { return call.output + call.row(task, t) * row_bytes; });
      head.store_state(call.last + task * call.cells);
    }
  });
}

}  // namespace
