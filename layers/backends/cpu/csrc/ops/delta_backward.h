// The gradients of the gated delta rule without a cache, as matrix products over chunks of tokens.
//
// A chunk begins with the state S. Let D[i, j] be what is left of token j's write at token i, `left` what is
// left of S at each token, and `kept` the last row of D. With A = D * K K^T below the diagonal, and
// P = D * Q K^T on and below it:
//
//   R = V - left * K S - A U        U = strength * R
//   O = left * Q S + P U            S' = left[last] * S + (kept * K)^T U
//
// One pass through the chunks notes each S, R and A. A second goes back, and carries the gradient of S.
#pragma once

#include "ops/gated_delta.h"

namespace {

constexpr Index DELTA_CHUNK = 32;

// Rows are padded to whole cache lines, and an odd number of them keeps a column out of one cache set.
constexpr Index odd_lines(Index width) { return (ceil_div(width, 16) | 1) * 16; }

struct DeltaBackwardArgs : DeltaOperands {
  explicit DeltaBackwardArgs(Call call) : DeltaOperands{call} {}
  Strided d_output = in.heads("d_output", rule.dtype, value.shape);
  const float* d_last = in.array<float>("d_last_state", batch * heads * cells);
  // Each value head has its own gradient of the query and the key, for the caller to add up.
  Rows d_query = in.rows("d_query", FLOATS, rows* rule.key_size);
  Rows d_key = in.rows("d_key", FLOATS, rows* rule.key_size);
  Rows d_value = in.rows("d_value", FLOATS, rows* rule.value_size);
  float *d_strength = in.array<float>("d_strength", rows),
        *d_log_decay = in.array<float>("d_log_decay", rows);
  float* d_initial = in.array<float>("d_state", batch * heads * cells);
  int threads = in.threads();
  // The notes grow with the tokens, so they are not left in scratch memory. Each busy thread has its own.
  Index chunk_notes = round_up(rule.value_size, 16) * odd_lines(rule.key_size) +
                      DELTA_CHUNK * (odd_lines(rule.value_size) + DELTA_CHUNK);
  Index head_notes = ceil_div(tokens, DELTA_CHUNK) * chunk_notes;
  float* notes = in.array<float>("notes", std::min<Index>(threads, batch* heads) * head_notes + 16);
};

class DeltaHeadBackward {
  static constexpr Index C = DELTA_CHUNK;

 public:
  // Without memory, it only finds its `size`.
  DeltaHeadBackward(const DeltaBackwardArgs& call, float* memory) : call_(call), memory_(memory) {}
  Index size() const { return used_; }

  void run(Index task, float* notes) {
    std::fill(memory_, memory_ + used_, 0.0f);  // the padding stays zero
    task_ = task, notes_ = notes;
    const Index chunks = ceil_div(call_.tokens, C), at = task * call_.cells, size = rule_.value_size;
    if (call_.initial) load_state(call_.initial + at);
    for (Index chunk = 0; chunk < chunks; chunk++) load_chunk(chunk, false), advance(chunk + 1 < chunks);
    load_state(call_.d_last + at);
    for (Index chunk = chunks - 1; chunk >= 0; chunk--) {
      load_chunk(chunk, true);
      through_writes(), through_state(), through_pairs(), store_gradients(), retreat();
    }
    for (Index k = 0; k < rule_.key_size; k++)
      std::memcpy(call_.d_initial + at + k * size, state_.at(k), size * 4);
  }

 private:
  enum Part { FULL, LOWER, UPPER };  // of the left factor, which has zeros elsewhere

  // c[rows, width] (+)= a[rows, depth] @ b[depth, width]
  static void product(Floats c, Floats a, Floats b, Index rows, Index depth, Index width, bool add,
                      Part part = FULL) {
    const auto columns = [&](Index i, auto vectors) {
      for (Index r = 0; r < rows; r += TILE_ROWS) {
        const Index count = std::min<Index>(TILE_ROWS, rows - r);
        const Index from = part == UPPER ? r : 0, to = part == LOWER ? r + count : depth;
        const Stored right{reinterpret_cast<const char*>(b.at(from, i)), b.row * 4};
        multiply<Float32, vectors.value>(a.from(r, from), right, c.from(r, i), count, to - from, add);
      }
    };
    Index i = 0;
    for (; i + PANEL <= width; i += PANEL) columns(i, std::integral_constant<int, TILE_VECTORS>{});
    for (; i + 2 * LANES <= width; i += 2 * LANES) columns(i, std::integral_constant<int, 2>{});
    for (; i < width; i += LANES) columns(i, std::integral_constant<int, 1>{});
  }

  static Floats flipped(Floats a) { return {a.data, a.column, a.row}; }

  static void copy_transposed(Floats to, Floats from, Index rows, Index width) {
    for (Index r = 0; r < rows; r += LANES) {
      for (Index i = 0; i < width; i += LANES) {
        Vec block[LANES];
        UNROLL for (int n = 0; n < LANES; n++) block[n] = vec(from.at(r + n, i));
        transpose(block);
        UNROLL for (int n = 0; n < LANES; n++) vec(to.at(i + n, r)) = block[n];
      }
    }
  }

  static float dot(const float* a, const float* b, Index width) {
    Vec sums{};
    for (Index i = 0; i < width; i += LANES) sums += vec(a + i) * vec(b + i);
    return sum_of(sums);
  }

  static void scale(float* to, const float* from, float factor, Index width) {
    for (Index i = 0; i < width; i += LANES) vec(to + i) = vec(from + i) * factor;
  }

  static void add(float* to, const float* from, float factor, Index width) {
    for (Index i = 0; i < width; i += LANES) vec(to + i) += vec(from + i) * factor;
  }

  void load_state(const float* from) {
    std::fill(state_.data, state_.at(dk_), 0.0f);
    for (Index k = 0; k < rule_.key_size; k++)
      widen<Float32>(state_.at(k), reinterpret_cast<const char*>(from + k * rule_.value_size),
                     rule_.value_size);
  }

  void load_chunk(Index chunk, bool going_back) {
    first_ = chunk * C, n_ = std::min(C, call_.tokens - first_);
    noted_state_ = {notes_ + chunk * call_.chunk_notes, odd_lines(dk_), 1};
    residuals_ = {noted_state_.at(dv_), odd_lines(dv_), 1};
    overlaps_ = {residuals_.at(C), C, 1};
    const auto d_output = [&](Index t) {
      return call_.d_output.at(task_ / call_.heads, t, task_ % call_.heads);
    };
    for (Index t = 0; t < n_; t++) {
      if (const Index ahead = first_ + t + rule_.AHEAD; ahead < call_.tokens) {
        rule_.fetch(call_.token(task_, ahead));
        if (going_back) prefetch(d_output(ahead), rule_.value_size * size_of(rule_.dtype));
      }
      const DeltaToken token = call_.token(task_, first_ + t);
      key_factors_[t] = rule_.load_scaled(keys_.at(t), token.key, 1.0f);
      if (going_back) query_factors_[t] = rule_.load_scaled(queries_.at(t), token.query, 1.0f);
      widen(rule_.dtype, given_.at(t), going_back ? d_output(first_ + t) : token.value, rule_.value_size);
      if (going_back) scale(queries_.at(t), queries_.at(t), rule_.scale, dk_);
      strengths_[t] = token.strength;
      // Products of decays, unlike differences of their logarithms, stay exact after a decay of zero.
      const float decay = exp(splat(token.log_decay))[0];
      const auto faded = [&](Vec x) {
        return x * decay < 1e-20f ? Vec{} : x * decay;
      };  // subnormals are slow
      for (Index j = 0; j < C; j += LANES)
        vec(decays_.at(t, j)) = t ? faded(vec(decays_.at(t - 1, j))) : Vec{};
      *decays_.at(t, t) = 1.0f;
      left_[t] = faded(splat(t ? left_[t - 1] : 1.0f))[0];
    }
    copy_transposed(keys_t_, keys_, C, dk_);
  }

  float kept(Index t) const { return *decays_.at(n_ - 1, t); }

  // Multiplies by `factor` * D where the column is less than the row plus `diagonal`, and zeroes the rest.
  void fade(Floats pairs, float factor, Index diagonal) const {
    for (Index i = 0; i < n_; i++) {
      for (Index j = 0; j < C; j += LANES) vec(pairs.at(i, j)) *= vec(decays_.at(i, j)) * factor;
      std::fill(pairs.at(i, i + diagonal), pairs.at(i, C), 0.0f);
    }
  }

  // Notes S^T, R and -A, and moves the state on.
  void advance(bool more) {
    copy_transposed(noted_state_, state_, dk_, dv_);
    product(overlaps_, keys_, keys_t_, n_, dk_, C, false);
    fade(overlaps_, -1.0f, 0);
    product(residuals_, keys_, state_, n_, dk_, dv_, false);
    for (Index r = 0; r < n_; r += TILE_ROWS) {
      const Index end = std::min(r + TILE_ROWS, n_);
      for (Index t = r; t < end; t++) {
        scale(residuals_.at(t), residuals_.at(t), -left_[t], dv_);
        add(residuals_.at(t), given_.at(t), 1.0f, dv_);
      }
      product(residuals_.from(r), overlaps_.from(r), writes_, end - r, r, dv_, true);
      for (Index t = r; t < end; t++) {
        for (Index j = r; j < t; j++) add(residuals_.at(t), writes_.at(j), *overlaps_.at(t, j), dv_);
        scale(writes_.at(t), residuals_.at(t), strengths_[t], dv_);
      }
    }
    if (!more) return;
    for (Index t = 0; t < n_; t++) scale(writes_.at(t), writes_.at(t), kept(t), dv_);
    scale(state_.data, state_.data, left_[n_ - 1], dk_ * state_.row);
    product(state_, keys_t_, writes_, dk_, n_, dv_, true);
  }

  // From here on `state_` is the gradient of S', and `given_` that of O. This finds those of V and the
  // strengths.
  void through_writes() {
    product(scores_, queries_, keys_t_, n_, dk_, C, false);
    fade(scores_, 1.0f, 1);
    product(d_values_, keys_, state_, n_, dk_, dv_, false);
    for (Index t = 0; t < n_; t++) {
      scale(d_values_.at(t), d_values_.at(t), kept(t), dv_);
      scale(writes_.at(t), residuals_.at(t), strengths_[t], dv_);
    }
    product(d_values_, flipped(scores_), given_, n_, n_, dv_, true, UPPER);
    for (Index r = (n_ - 1) / TILE_ROWS * TILE_ROWS; r >= 0; r -= TILE_ROWS) {
      const Index end = std::min(r + TILE_ROWS, n_);
      product(d_values_.from(r), flipped(overlaps_).from(r, end), d_values_.from(end), end - r, n_ - end, dv_,
              true);
      for (Index t = end - 1; t >= r; t--) {
        for (Index i = t + 1; i < end; i++) add(d_values_.at(t), d_values_.at(i), *overlaps_.at(i, t), dv_);
        write(call_.d_strength + call_.row(task_, first_ + t), dot(d_values_.at(t), residuals_.at(t), dv_));
        scale(d_values_.at(t), d_values_.at(t), strengths_[t], dv_);
      }
    }
  }

  // Adds what queries and keys read from S, and what keys write to S'. A token's decay has a part in every
  // term that passes it, and summing just those avoids cancellation.
  void through_state() {
    copy_transposed(state_t_, state_, dk_, dv_);
    product(d_queries_, given_, noted_state_, n_, dv_, dk_, false);
    product(d_recalls_, d_values_, noted_state_, n_, dv_, dk_, false);
    product(d_keys_, writes_, state_t_, n_, dv_, dk_, false);
    float passing = 0;
    for (Index v = 0; v < dv_; v++) passing += dot(noted_state_.at(v), state_t_.at(v), dk_);
    passing *= left_[n_ - 1];
    for (Index t = 0; t < n_; t++) {
      d_decays_[t] = passing;
      scale(d_keys_.at(t), d_keys_.at(t), kept(t), dk_);
      passing += dot(d_keys_.at(t), keys_.at(t), dk_);
    }
    passing = 0;
    for (Index t = n_ - 1; t >= 0; t--) {
      scale(d_queries_.at(t), d_queries_.at(t), left_[t], dk_);
      add(d_keys_.at(t), d_recalls_.at(t), -left_[t], dk_);
      passing +=
          dot(d_queries_.at(t), queries_.at(t), dk_) - left_[t] * dot(d_recalls_.at(t), keys_.at(t), dk_);
      d_decays_[t] += passing;
    }
  }

  // Adds what passes between two tokens of the chunk.
  void through_pairs() {
    copy_transposed(writes_t_, writes_, C, dv_);
    product(d_scores_, given_, writes_t_, n_, dv_, C, false);
    product(d_overlaps_, d_values_, writes_t_, n_, dv_, C, false);
    float later[C] = {};  // for each token, its terms with all tokens from the i-th on
    for (Index i = n_ - 1; i > 0; i--) {
      float passing = 0;
      for (Index j = 0; j < i; j++) {
        later[j] += *d_scores_.at(i, j) * *scores_.at(i, j) + *d_overlaps_.at(i, j) * *overlaps_.at(i, j);
        passing += later[j];
      }
      d_decays_[i] += passing;
    }
    fade(d_scores_, 1.0f, 1), fade(d_overlaps_, -1.0f, 0);
    for (Index i = 0; i < n_; i++) {
      for (Index j = 0; j < i; j++) *d_overlaps_.at(j, i) = *d_overlaps_.at(i, j);
    }
    product(d_queries_, d_scores_, keys_, n_, n_, dk_, true, LOWER);
    product(d_keys_, flipped(d_scores_), queries_, n_, n_, dk_, true, UPPER);
    product(d_keys_, d_overlaps_, keys_, n_, n_, dk_, true);
  }

  // `scaled` is the operand after `load_scaled` multiplied it by `factor`, and then by `length`.
  void store_unscaled(const Rows& to, Index row, float* gradient, const float* scaled, float factor,
                      float length) {
    if (rule_.unit_length && length != 0)
      add(gradient, scaled, -dot(gradient, scaled, dk_) / length / length, dk_);
    scale(gradient, gradient, factor * length, dk_);
    store_row(to, row, gradient, rule_.key_size);
  }

  static void store_row(const Rows& to, Index row, const float* from, Index size) {
    narrow(to.dtype, to.data + row * size * size_of(to.dtype), from, size);
  }

  void store_gradients() {
    for (Index t = 0; t < n_; t++) {
      const Index row = call_.row(task_, first_ + t);
      store_unscaled(call_.d_query, row, d_queries_.at(t), queries_.at(t), query_factors_[t], rule_.scale);
      store_unscaled(call_.d_key, row, d_keys_.at(t), keys_.at(t), key_factors_[t], 1.0f);
      store_row(call_.d_value, row, d_values_.at(t), rule_.value_size);
      write(call_.d_log_decay + row, d_decays_[t]);
    }
  }

  // Turns the gradient of S' into that of S.
  void retreat() {
    for (Index t = 0; t < n_; t++) {
      scale(given_.at(t), given_.at(t), left_[t], dv_);
      scale(d_values_.at(t), d_values_.at(t), -left_[t], dv_);
    }
    scale(state_.data, state_.data, left_[n_ - 1], dk_ * state_.row);
    product(state_, flipped(queries_), given_, dk_, n_, dv_, true);
    product(state_, keys_t_, d_values_, dk_, n_, dv_, true);
  }

  Floats matrix(Index rows, Index width) {
    const Index begin = std::exchange(used_, used_ + rows * odd_lines(width));
    return {memory_ ? memory_ + begin : nullptr, odd_lines(width), 1};
  }

  const DeltaBackwardArgs& call_;
  float* const memory_;
  const DeltaRule& rule_ = call_.rule;
  const Index dk_ = round_up(rule_.key_size, 16), dv_ = round_up(rule_.value_size, 16);
  Index used_ = 0, task_ = 0, first_ = 0, n_ = 0;  // The chunk has `n_` tokens.
  const Floats state_ = matrix(dk_, dv_), state_t_ = matrix(dv_, dk_);
  const Floats queries_ = matrix(C, dk_), keys_ = matrix(C, dk_), keys_t_ = matrix(dk_, C);
  const Floats d_queries_ = matrix(C, dk_), d_keys_ = matrix(C, dk_), d_recalls_ = matrix(C, dk_);
  const Floats given_ = matrix(C, dv_), d_values_ = matrix(C, dv_);
  const Floats writes_ = matrix(C, dv_), writes_t_ = matrix(dv_, C);
  const Floats decays_ = matrix(C, C), scores_ = matrix(C, C);
  const Floats d_scores_ = matrix(C, C), d_overlaps_ = matrix(C, C);
  float* notes_ = nullptr;
  Floats noted_state_{}, residuals_{}, overlaps_{};
  float strengths_[C], left_[C], query_factors_[C], key_factors_[C], d_decays_[C];
};

void recur_backward(const DeltaBackwardArgs& call) {
  const Index tasks = call.batch * call.heads, size = DeltaHeadBackward(call, nullptr).size();
  const int threads = team_size(call.threads, call.rows * call.cells);
  float* memory = scratch(threads * size);
  float* notes = reinterpret_cast<float*>((reinterpret_cast<uintptr_t>(call.notes) + 63) / 64 * 64);
  Queue queue, busy;
  in_parallel(threads, [&](Worker worker) {
    DeltaHeadBackward head(call, memory + worker.id * size);
    for (Index task, slot = -1; (task = queue.take()) < tasks;) {
      if (slot < 0) slot = busy.take();
      head.run(task, notes + slot * call.head_notes);
    }
  });
}

}  // namespace
