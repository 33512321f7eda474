// Mixture of experts: routes each token, and sums the weighted outputs of its experts.
#pragma once

#include "bindings/launch.h"
#include "core/simd.h"
#include "ops/linear.h"

namespace {

struct RoutingArgs : Call {
  Rows logits = in.rows("logits", Dtype::float32);
  Index tokens = logits.count, experts = logits.width, top_k = in.integer("top_k");
  const float* bias = in.optional().array<float>("bias", experts);  // It makes the scores sigmoids.
  float* weights = in.array<float>("weights", tokens* top_k);
  Index* chosen = in.array<Index>("chosen", tokens* top_k);
  Index groups = in.integer("groups"), top_groups = in.integer("top_groups");
  bool normalize = in.flag("normalize");
  float scale = in.real("scale");
};

// Puts the `count` of `order` that have the most merit first. As in PyTorch, NaN has the most.
inline void rank(std::vector<Index>& order, Index count, const float* merit) {
  const auto key = [&](Index i) { return std::pair(std::isnan(merit[i]) ? INFINITY : merit[i], -i); };
  std::partial_sort(order.begin(), order.begin() + count, order.end(),
                    [&](Index a, Index b) { return key(a) > key(b); });
}

inline void score_experts(const RoutingArgs& call, Index token, float* scores, float* merit) {
  const Index count = call.experts;
  widen<Float32>(scores, call.logits.at(token), count);
  const float peak = *std::max_element(scores, scores + count);
  for (Index i = 0; i < count; i += LANES)
    vec(scores + i) = call.bias ? sigmoid(vec(scores + i)) : exp(vec(scores + i) - peak);
  const float sum = call.bias ? 1.0f : std::accumulate(scores, scores + count, 0.0);
  for (Index i = 0; i < count; i += LANES) {
    vec(scores + i) /= sum;
    vec(merit + i) = vec(scores + i) + (call.bias ? load<Float32>(call.bias, i, count) : Vec{});
  }
}

void route(const RoutingArgs& call) {
  const Index padded = round_up(call.experts, 16), size = call.experts / call.groups;
  float *scores = scratch(3 * padded), *merit = scores + padded, *group_merit = merit + padded;
  std::vector<Index> groups(call.groups), eligible;
  const auto enlist = [&](Index group) {
    for (Index i = 0; i < size; i++) eligible.push_back(group * size + i);
  };
  for (Index token = 0; token < call.tokens; token++) {
    score_experts(call, token, scores, merit);
    std::iota(groups.begin(), groups.end(), 0);
    if (call.top_groups < call.groups) {
      const Index counted = std::min<Index>(size, call.bias ? 2 : 1);
      for (Index group : groups) {
        eligible.clear();
        enlist(group);
        rank(eligible, counted, merit);
        group_merit[group] = merit[eligible[0]] + (counted > 1 ? merit[eligible[1]] : 0.0f);
      }
      rank(groups, call.top_groups, group_merit);
    }
    eligible.clear();
    std::for_each_n(groups.begin(), call.top_groups, enlist);
    rank(eligible, call.top_k, merit);
    float sum = 0;
    for (Index k = 0; k < call.top_k; k++) sum += scores[eligible[k]];
    for (Index k = 0; k < call.top_k; k++) {
      const float weight = scores[eligible[k]] / (call.normalize ? sum + 1e-20f : 1.0f);
      call.chosen[token * call.top_k + k] = eligible[k];
      call.weights[token * call.top_k + k] = weight * call.scale;
    }
  }
}

struct MoEArgs : Call {
  Rows input = in.rows("input", FLOATS);
  Dtype dtype = input.dtype;
  Index tokens = input.count, hidden_size = input.width;
  Index top_k = in.integer("top_k"), inner_size = in.integer("inner_size");
  char* output = in.rows("output", dtype, input.size()).data;
  const float* weights = in.array<float>("weights", tokens* top_k);
  const Index* chosen = in.array<Index>("chosen", tokens* top_k);
  std::vector<Index> numbers = in.integers("numbers");  // These experts are at hand; others add nothing.
  std::vector<Weight> matrices = read_matrices();       // Each expert has a gate, an up and a down weight.
  float limit = in.optional().real("limit");            // It caps what gate and up give, unless it is 0.
  bool round_floats = in.flag("round_floats");
  int threads = in.threads();

  std::vector<Weight> read_matrices() const {
    std::vector<Weight> found(in.list("matrices"));
    in.require(found.size() == 3 * numbers.size(), "each expert needs three weights");
    for (size_t i = 0; i < found.size(); i++) {
      const bool down = i % 3 == 2;
      found[i] = in.weight("matrices", down ? inner_size : hidden_size);
      in.require(found[i].rows == (down ? hidden_size : inner_size), "all experts must have one size");
    }
    return found;
  }
};

// gates = silu(min(gates, limit)) * clamp(ups, -limit, limit)
template <class T>
void gate_within(float limit, char* gates, const char* ups, Index count) {
  const auto capped = [&](Vec x) { return x > limit ? splat(limit) : x; };
  for (Index i = 0; i < count; i += LANES) {
    const Vec up = -capped(-capped(load<T>(ups, i, count)));
    store<T>(gates, i, count, silu(capped(load<T>(gates, i, count))) * up);
  }
}

// `inner` has room for the outputs of both gate and up.
inline void run_expert(const MoEArgs& call, const Weight* matrices, Index count, char* rows, char* inner) {
  const Index hidden = call.hidden_size, width = call.inner_size;
  const bool limited = call.limit > 0;
  char* ups = inner + (limited ? count * width * size_of(call.dtype) : 0);
  const Projection::Part gate{matrices[0], {}, inner}, up{matrices[1], {}, ups};
  project({{call.dtype, rows, count, hidden}, {gate, up}, !limited, call.round_floats, call.threads});
  if (limited)
    with_type(call.dtype,
              [&](auto type) { gate_within<decltype(type)>(call.limit, inner, ups, count * width); });
  const Projection::Part down{matrices[2], {}, rows};
  project({{call.dtype, inner, count, width}, {down}, false, call.round_floats, call.threads});
}

void moe(const MoEArgs& call) {
  const Index hidden = call.hidden_size, element = size_of(call.dtype), row_bytes = hidden * element;
  std::vector<std::pair<Index, Index>> choices(call.tokens * call.top_k);  // an expert, and where it is named
  for (size_t i = 0; i < choices.size(); i++) choices[i] = {call.chosen[i], i};
  std::sort(choices.begin(), choices.end());
  std::vector<float> sums(call.tokens * hidden);
  std::vector<char> rows, inner;

  for (size_t expert = 0; expert < call.numbers.size(); expert++) {
    const auto first_of = [&](Index number) {
      return std::lower_bound(choices.begin(), choices.end(), std::pair(number, Index{0}));
    };
    const auto own = first_of(call.numbers[expert]);
    const Index count = first_of(call.numbers[expert] + 1) - own;
    if (count == 0) continue;
    rows.resize(count * row_bytes);
    inner.resize(2 * count * call.inner_size * element);
    for (Index r = 0; r < count; r++)
      std::memcpy(&rows[r * row_bytes], call.input.at(own[r].second / call.top_k), row_bytes);
    run_expert(call, &call.matrices[3 * expert], count, rows.data(), inner.data());
    with_type(call.dtype, [&](auto type) {
      for (Index r = 0; r < count; r++) {
        float* sum = &sums[own[r].second / call.top_k * hidden];
        const float share = read<float>(call.weights + own[r].second);
        for (Index i = 0; i < hidden; i += LANES) {
          const Vec result = load<decltype(type)>(&rows[r * row_bytes], i, hidden);
          store<Float32>(sum, i, hidden, load<Float32>(sum, i, hidden) + result * share);
        }
      }
    });
  }
  convert(Dtype::float32, sums.data(), call.dtype, call.output, sums.size());
}

}  // namespace
