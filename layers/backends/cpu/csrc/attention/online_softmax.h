// Running softmax of a tile of query rows over blocks of keys, in two layouts.
//
// A row is one query head of one token. The heads that share a KV head are adjacent rows, so they
// share each read of a key, and rows are in order of position.
#pragma once

#include "attention/args.h"
#include "attention/operands.h"
#include "gemm/microkernels.h"

namespace {

constexpr Index QUERY_ROWS = 64, KEY_BLOCK = 96;
constexpr Index FEW_QUERY_ROWS = 24;
constexpr Index MOST_STEP_TOKENS = 16;  // of a sequence, in a step that decodes or verifies draft tokens
constexpr float HIDDEN = -INFINITY;
constexpr float NO_PEAK = -3.0e38f;  // finite, so that HIDDEN - NO_PEAK is not NaN

// Rounds down, since a query before the first key has a negative position.
constexpr Index position_of(Index row, Index group) { return (row < 0 ? row - group + 1 : row) / group; }

inline bool is_step(const Sequence& sequence) {
  return sequence.end - sequence.first_new <= MOST_STEP_TOKENS;
}

struct Tile {
  Sequence sequence;
  Index number, kv_head, group;  // the number is the sequence's
  Index first_row, rows;         // row r is at position (first_row + r) / group
  Index key_begin, key_end;
  bool first_split;
  Index rows_alone;  // In a step, these choose the layout: the rows that it would have with a single token.

  Index position(Index r) const { return position_of(first_row + r, group); }
  Index head(Index r) const { return (kv_head - position(r)) * group + first_row + r; }
  Index token(Index r) const { return position(r) + sequence.shift; }
  const char* row_of(const Strided& queries, Index r) const {
    return queries.at(sequence.batch, token(r), head(r));
  }
};

// Lists real keys at rising positions.
struct KeyBlock {
  Listed key, value;
  const Index* positions;
  Index count;
  bool kept;  // seen only by the rows whose window they are outside of
};

// Holds each row's highest score, the sum of exp(score - peak), and the values weighted likewise.
struct RunningSoftmax {
  float *peak, *sum;
  Floats values;

  static Index size(const AttentionArgs& call, Index rows) {
    return 2 * QUERY_ROWS + rows * round_up(call.value_size, 16);
  }
  RunningSoftmax(const AttentionArgs& call, float* memory)
      : peak(memory),
        sum(memory + QUERY_ROWS),
        values{memory + 2 * QUERY_ROWS, round_up(call.value_size, 16), 1} {}

  void clear() const {
    std::fill_n(peak, QUERY_ROWS, NO_PEAK);
    std::fill_n(sum, QUERY_ROWS, 0.0f);
  }
};

inline void scale_scores(const AttentionArgs& call, float* scores, Index count) {
  const float scale = call.scale, cap = call.softcap;
  if (cap > 0) {
    for (Index i = 0; i < count; i += LANES) vec(scores + i) = tanh(vec(scores + i) * scale / cap) * cap;
  } else {
    for (Index i = 0; i < count; i += LANES) vec(scores + i) *= scale;
  }
}

// ALiBi lowers a score by the head's slope times the distance from the query to the key.
INLINE Vec alibi(Vec slope, Vec offset) { return slope * larger(offset, -offset); }

// Holds ALiBi for rows of scores whose lanes run along a block of up to `KEYS` keys.
template <Index KEYS>
struct AlibiAlongKeys {
  Index origin;  // Positions count from here, so that floats hold those nearby exactly.
  alignas(64) float keys[KEYS];
  float query, slope;

  void set_keys(const KeyBlock& block) {
    origin = block.positions[0];
    for (Index j = 0; j < round_up(block.count, LANES); j++)
      keys[j] = j < block.count ? block.positions[j] - origin : 0;
  }
  void set_row(const AttentionArgs& call, const Tile& tile, Index r) {
    query = tile.position(r) - origin, slope = call.slope_of(tile.number, tile.head(r));
  }
  Vec at(Index j) const { return alibi(splat(slope), vec(keys + j) - query); }
};

// Hides scores[r, j] wherever the row `first_row + r` may not see key j of the block.
inline void hide_scores(const AttentionArgs& call, Index group, Index first_row, Index rows,
                        const KeyBlock& block, Floats scores) {
  const auto first_row_at = [&](Index position) {
    return std::clamp<Index>(position * group - first_row, 0, rows);
  };
  const Index first = block.positions[0], last = block.positions[block.count - 1];
  const bool inside = first_row_at(last - call.ahead) == 0 && first_row_at(first + call.behind + 1) == rows;
  if (inside && !block.kept) return;
  for (Index j = 0; j < block.count; j++) {
    const auto hide = [&](Index from, Index to) {
      for (Index r = from; r < to; r++) *scores.at(r, j) = HIDDEN;
    };
    const Index begin = first_row_at(block.positions[j] - call.ahead);
    const Index end = first_row_at(block.positions[j] + call.behind + 1);
    if (block.kept) {
      hide(call.causal ? 0 : begin, end);
    } else {
      hide(0, begin);
      hide(end, rows);
    }
  }
}

inline Index softmax_scratch_size(const AttentionArgs& call) {
  const Index channels = round_up(call.head_size, 16) + round_up(call.value_size, 16);
  return (QUERY_ROWS + KEY_BLOCK) * channels + QUERY_ROWS * KEY_BLOCK;
}

// In a decode step, lanes run along the channels, and keys and values are read once, where they lie.
template <class T>
struct FewRows {
  const AttentionArgs& call;
  const Tile& tile;
  RunningSoftmax running;
  Floats scores, queries;

  FewRows(const AttentionArgs& call, const Tile& tile, RunningSoftmax running, float* memory)
      : call(call),
        tile(tile),
        running(running),
        scores{memory, KEY_BLOCK, 1},
        queries{scores.at(QUERY_ROWS), round_up(call.head_size, 16), 1} {
    std::fill_n(running.values.data, tile.rows * running.values.row, 0.0f);
  }

  void load_queries(const Strided& source) {
    for (Index r = 0; r < tile.rows; r++)
      widen(call.dtype, queries.at(r), tile.row_of(source, r), call.head_size);
  }

  void absorb(const KeyBlock& block) {
    dot_products<T>(queries, block.key, scores, tile.rows, block.count, call.head_size);
    for (Index r = 0; r < tile.rows; r++) scale_scores(call, scores.at(r), block.count);
    if (call.slopes.data) add_alibi(block);
    hide_scores(call, tile.group, tile.first_row, tile.rows, block, scores);
    for (Index r = 0; r < tile.rows; r++) weigh(r, block.count);
    add_products<T>(scores, block.value, running.values, tile.rows, block.count, call.value_size);
  }

  void add_alibi(const KeyBlock& block) {
    AlibiAlongKeys<KEY_BLOCK> bias;
    bias.set_keys(block);
    for (Index r = 0; r < tile.rows; r++) {
      bias.set_row(call, tile, r);
      for (Index j = 0; j < block.count; j += LANES) vec(scores.at(r, j)) -= bias.at(j);
    }
  }

  void weigh(Index r, Index count) {
    float* row = scores.at(r);
    std::fill(row + count, row + round_up(count, LANES), HIDDEN);
    Vec highest = splat(running.peak[r]), sum{};
    for (Index j = 0; j < count; j += LANES) highest = larger(vec(row + j), highest);
    const float peak = max_of(highest);
    for (Index j = 0; j < count; j += LANES) sum += vec(row + j) = exp(vec(row + j) - peak);
    if (peak > running.peak[r]) {
      const Vec fade = exp(splat(running.peak[r] - peak));
      for (Index i = 0; i < call.value_size; i += LANES) vec(running.values.at(r, i)) *= fade;
      running.sum[r] *= fade[0];
      running.peak[r] = peak;
    }
    running.sum[r] += sum_of(sum);
  }

  void finish() {}
};

// In a prefill, lanes run along the rows, so the softmax needs no reduction across lanes and any head
// size fills the vectors. Queries, scores and weighted values are held transposed, a panel at a time.
template <class T, class Operands>
struct ManyRows {
  using Word = typename Operands::Word;
  static constexpr int PER_WORD = Operands::PER_WORD;

  const AttentionArgs& call;
  const Tile& tile;
  RunningSoftmax running;
  Index key_size, value_size;  // padded
  Floats keys, values;
  float *queries, *weighted, *scores;
  alignas(64) float rounded_sums[QUERY_ROWS] = {};  // of the weights as they multiply the values

  ManyRows(const AttentionArgs& call, const Tile& tile, RunningSoftmax running, float* memory)
      : call(call),
        tile(tile),
        running(running),
        key_size(round_up(call.head_size, 16)),
        value_size(running.values.row),
        keys{memory, key_size, 1},
        values{keys.at(KEY_BLOCK), value_size, 1},
        queries(values.at(KEY_BLOCK)),
        weighted(queries + QUERY_ROWS * key_size),
        scores(weighted + QUERY_ROWS * value_size) {
    std::fill_n(weighted, QUERY_ROWS * value_size, 0.0f);
  }

  void load_queries(const Strided& source) {
    for (Index first = 0; first < tile.rows; first += PANEL) {
      const auto row_at = [&](Index r) { return tile.row_of(source, first + r); };
      with_type(call.dtype, [&](auto type) {
        Operands::template load_panel<decltype(type)>(queries + first * key_size, row_at, tile.rows - first,
                                                      call.head_size);
      });
    }
  }

  void absorb(const KeyBlock& block) {
    const auto key_at = [&](Index j) { return block.key.at(j); };
    const auto value_at = [&](Index j) { return block.value.at(j); };
    Operands::template load_along<T>(keys, key_at, block.count, call.head_size);
    Operands::template load_across<T>(values, value_at, block.count, call.value_size);
    for (Index first = 0; first < tile.rows; first += PANEL) {
      multiply<Word>(keys, panel_at(queries + first * key_size), {scores, PANEL, 1}, block.count,
                     Operands::words(call.head_size), false);
      scale_scores(call, scores, block.count * PANEL);
      const Index rows = std::min(PANEL, tile.rows - first);
      if (call.slopes.data) add_alibi(first, rows, block);
      hide_scores(call, tile.group, tile.first_row + first, rows, block, {scores, 1, PANEL});
      weigh(first, block.count);
      const Floats by_channel{values.data, 1, values.row}, output{weighted + first * value_size, PANEL, 1};
      multiply<Word>(by_channel, panel_at(scores), output, call.value_size, Operands::words(block.count),
                     true);
    }
  }

  void add_alibi(Index first, Index rows, const KeyBlock& block) {
    alignas(64) float slopes[PANEL] = {}, offsets[PANEL] = {};
    const Index origin = tile.position(first);
    for (Index r = 0; r < rows; r++) {
      slopes[r] = call.slope_of(tile.number, tile.head(first + r));
      offsets[r] = tile.position(first + r) - origin;
    }
    for (Index j = 0; j < block.count; j++) {
      const float key = block.positions[j] - origin;
      for (Index r = 0; r < PANEL; r += LANES)
        vec(scores + j * PANEL + r) -= alibi(vec(slopes + r), vec(offsets + r) - key);
    }
  }

  void weigh(Index first, Index count) {
    float *const weights = scores, *const output = weighted + first * value_size;
    Vec peak[TILE_VECTORS], fade[TILE_VECTORS], sum[TILE_VECTORS] = {}, rounded_sum[TILE_VECTORS] = {};
    UNROLL for (int v = 0; v < TILE_VECTORS; v++) peak[v] = vec(running.peak + first + v * LANES);
    for (Index j = 0; j < count; j++) {
      UNROLL for (int v = 0; v < TILE_VECTORS; v++) peak[v] =
          larger(vec(weights + j * PANEL + v * LANES), peak[v]);
    }
    std::fill(weights + count * PANEL, weights + round_up(count, PER_WORD) * PANEL, HIDDEN);
    Vec ones[PER_WORD];
    std::fill_n(ones, PER_WORD, splat(1.0f));
    for (Index j = 0; j < Operands::words(count); j++) {
      UNROLL for (int v = 0; v < TILE_VECTORS; v++) {
        Vec exact[PER_WORD];
        UNROLL for (int k = 0; k < PER_WORD; k++) sum[v] += exact[k] =
            Operands::weight(vec(weights + (j * PER_WORD + k) * PANEL + v * LANES) - peak[v]);
        const Vec word = vec(weights + j * PANEL + v * LANES) = Operands::join(exact);
        if constexpr (PER_WORD > 1)
          rounded_sum[v] = multiply_add(Word{}, rounded_sum[v], word, Operands::join(ones));
      }
    }
    UNROLL for (int v = 0; v < TILE_VECTORS; v++) {
      const Index row = first + v * LANES;
      fade[v] = exp(vec(running.peak + row) - peak[v]);
      vec(running.peak + row) = peak[v];
      vec(running.sum + row) = vec(running.sum + row) * fade[v] + sum[v];
      vec(rounded_sums + row) = vec(rounded_sums + row) * fade[v] + rounded_sum[v];
    }
    for (Index i = 0; i < value_size; i++) {
      UNROLL for (int v = 0; v < TILE_VECTORS; v++) vec(output + i * PANEL + v * LANES) *= fade[v];
    }
  }

  void finish() {
    for (Index first = 0; first < tile.rows; first += LANES) {
      const float* source = weighted + first / PANEL * PANEL * value_size + first % PANEL;
      // Scaling the rounded weights back to their true sum cancels the part of the error that they share.
      const Vec rounded_sum = vec(rounded_sums + first);
      const Vec correction = rounded_sum > 0.0f ? vec(running.sum + first) / rounded_sum : splat(1.0f);
      for (Index i = 0; i < value_size; i += LANES) {
        Vec block[LANES];
        UNROLL for (int k = 0; k < LANES; k++) block[k] = vec(source + (i + k) * PANEL) * correction;
        transpose(block);
        for (Index r = first; r < std::min(tile.rows, first + LANES); r++)
          vec(running.values.at(r, i)) = block[r - first];
      }
    }
  }
};

// Calls body(operands) with the form in which a sequence's queries are multiplied by `keys` keys. Float32
// serves where there is little to gain, and where a step must round like the decode steps that it replaces.
template <class T, class Body>
INLINE void with_operands(const AttentionArgs& call, const Sequence& sequence, Index keys, Body body) {
#ifdef HAS_BFLOAT16_DOTS
  if constexpr (std::is_same_v<T, BFloat16>) {
    if (call.dtype == Dtype::bfloat16 && !is_step(sequence) && keys > KEY_BLOCK)
      return body(BFloat16Operands{});
  }
#endif
  body(FloatOperands{});
}

// Calls body(softmax) with an empty softmax, in the layout that suits a tile with `keys` keys in all.
template <class T, class Body>
void with_softmax(const AttentionArgs& call, const Tile& tile, Index keys, RunningSoftmax running,
                  float* memory, Body body) {
  running.clear();
  const Index rows = is_step(tile.sequence) ? tile.rows_alone : tile.rows;
  if (rows <= FEW_QUERY_ROWS) return body(FewRows<T>(call, tile, running, memory));
  with_operands<T>(call, tile.sequence, keys, [&](auto operands) {
    body(ManyRows<T, decltype(operands)>(call, tile, running, memory));
  });
}

}  // namespace
