// The gated delta rule for one value head of one row.
#pragma once

#include "gemm/microkernels.h"

namespace {

struct DeltaToken {
  const char *query, *key, *value;
  float strength, log_decay;
};

struct DeltaRule {
  Dtype dtype;
  Index key_size, value_size;
  float scale;  // of the queries
  bool unit_length;

  // Widens a query or a key, and returns what it was multiplied by.
  float load_scaled(float* to, const char* from, float factor) const {
    widen(dtype, to, from, key_size);
    if (unit_length) {
      Vec squares{};
      for (Index i = 0; i < key_size; i += LANES) squares += vec(to + i) * vec(to + i);
      factor /= std::sqrt(sum_of(squares) + 1e-6f);
    }
    for (Index i = 0; i < key_size; i += LANES) vec(to + i) *= factor;
    return factor;
  }

  // A head's tokens lie too far apart for the processor to foresee.
  static constexpr Index AHEAD = 4;
  void fetch(const DeltaToken& token) const {
    prefetch(token.query, key_size * size_of(dtype)), prefetch(token.key, key_size * size_of(dtype));
    prefetch(token.value, value_size * size_of(dtype));
  }
};

// The state is held as panels of value channels, and a chunk of tokens passes over each panel while that lies
// in the first cache.
class DeltaHead {
 public:
  static constexpr Index CHUNK = 32;

  static Index size(const DeltaRule& rule) {
    const Index keys = round_up(rule.key_size, 16), values = round_up(rule.value_size, 64);
    return 2 * CHUNK * keys + (CHUNK + rule.key_size) * values;
  }

  DeltaHead(const DeltaRule& rule, float* memory)
      : rule_(rule),
        queries_{memory, round_up(rule.key_size, 16), 1},
        keys_(queries_.from(CHUNK)),
        values_{keys_.at(CHUNK), round_up(rule.value_size, 64), 1},
        state_(values_.at(CHUNK)) {}

  // Null stands for zeros.
  void load_state(const float* from) {
    const Index size = rule_.value_size;
    each_vector(
        [&](Vec& own, Index k, Index i) { own = from ? load<Float32>(from + k * size, i, size) : Vec{}; });
  }

  void store_state(float* to) {
    const Index size = rule_.value_size;
    each_vector([&](Vec& own, Index k, Index i) { store<Float32>(to + k * size, i, size, own); });
  }

  // Takes the state over these positions. `output_at` gives null for an output that is not wanted.
  template <class TokenAt, class OutputAt>
  void run(Index begin, Index end, TokenAt token_at, OutputAt output_at) {
    for (Index first = begin; first < end; first += CHUNK) {
      const Index count = std::min(CHUNK, end - first);
      for (Index t = 0; t < count; t++) {
        if (first + t + rule_.AHEAD < end) rule_.fetch(token_at(first + t + rule_.AHEAD));
        load_token(t, token_at(first + t));
      }
      for (Index column = 0; column < rule_.value_size; column += PANEL) sweep(column, count);
      for (Index t = 0; t < count; t++) {
        if (char* output = output_at(first + t)) narrow(rule_.dtype, output, values_.at(t), rule_.value_size);
      }
    }
  }

 private:
  // Calls body(a vector of the panels, its row in a stored state, its column).
  template <class Body>
  void each_vector(Body body) {
    const Index depth = rule_.key_size;
    for (Index k = 0; k < depth; k++) {
      for (Index i = 0; i < round_up(rule_.value_size, PANEL); i += LANES)
        body(vec(state_ + (i / PANEL * depth + k) * PANEL + i % PANEL), k, i);
    }
  }

  void load_token(Index t, const DeltaToken& token) {
    rule_.load_scaled(queries_.at(t), token.query, rule_.scale);
    rule_.load_scaled(keys_.at(t), token.key, 1.0f);
    std::fill(values_.at(t, rule_.value_size), values_.at(t + 1), 0.0f);
    widen(rule_.dtype, values_.at(t), token.value, rule_.value_size);
    strengths_[t] = token.strength;
    decays_[t] = exp(splat(token.log_decay))[0];
  }

  // Replaces values by outputs. One pass writes a token, and reads for its query and for the next key.
  void sweep(Index column, Index count) {
    const Index depth = rule_.key_size;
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

  const DeltaRule& rule_;
  const Floats queries_, keys_, values_;
  float* const state_;
  float strengths_[CHUNK], decays_[CHUNK];
};

}  // namespace
