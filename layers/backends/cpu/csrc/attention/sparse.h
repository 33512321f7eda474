// Sparse attention: the choice of each query's best distant keys, and one softmax over those and a window.
#pragma once

#include "attention/forward.h"
#include "attention/online_softmax.h"
#include "core/threads.h"
#include "gemm/microkernels.h"

namespace {

// Token t may see the first counts[t] keys of row rows[t]. Without a block table, a row is one page.
struct Distant : Call {
  Index tokens;
  Strided key;
  Rows table = in.optional().rows("distant_block_table", Dtype::int32);
  const Index *rows = in.array<Index>("rows", tokens), *counts = in.array<Index>("counts", tokens);

  std::pair<Index, Index> locate(Index row, Index number) const {
    if (!table.data) return {row, number};
    return {reinterpret_cast<int32_t*>(table.at(row))[number / key.shape[1]], number % key.shape[1]};
  }
};

struct IndexerArgs : Call {
  Rows query = in.rows("query", FLOATS);  // [tokens, heads, head_size]
  Index heads = std::max<Index>(1, in.integer("heads")), tokens = query.count / heads,
        head_size = query.width;
  const float* weights = in.optional().array<float>("weights", query.count);
  Index budget = in.integer("budget");
  int32_t* output = in.array<int32_t>("output", tokens* budget);
  int threads = in.threads();
  Distant distant{{in}, tokens, in.heads("distant_key", FLOATS, {0, 0, 0, head_size})};
};

// Scores a panel of keys, from number `first` on, for the `count` tokens from `token` on.
inline void score_panel(const IndexerArgs& call, Index token, Index count, Index first, Index keys,
                        Floats queries, Floats scores, float* panel) {
  const Distant& distant = call.distant;
  const auto key_at = [&](Index i) {
    const auto [page, slot] = distant.locate(distant.rows[token], first + i);
    return distant.key.at(page, slot, 0);
  };
  with_type(distant.key.dtype, [&](auto type) {
    pack_transposed<decltype(type)>(panel, key_at, keys - first, 0, call.head_size);
  });
  const Floats products{panel + queries.row * PANEL, PANEL, 1};
  multiply<Float32>(queries, panel_at(panel), products, count * call.heads, call.head_size, false);
  for (Index t = 0; t < count; t++) {
    Vec sums[TILE_VECTORS] = {};
    for (Index h = 0; h < call.heads; h++) {
      const float weight = call.weights ? call.weights[(token + t) * call.heads + h] : 1.0f;
      UNROLL for (int v = 0; v < TILE_VECTORS; v++) sums[v] +=
          weight * larger(Vec{}, vec(products.at(t * call.heads + h, v * LANES)));
    }
    // As in PyTorch, NaN ranks first.
    UNROLL for (int v = 0; v < TILE_VECTORS; v++) vec(scores.at(t, first + v * LANES)) =
        sums[v] == sums[v] ? sums[v] : splat(INFINITY);
  }
}

// Lists the best in rising order, which is the order to read them in. Of equals it takes the earliest.
inline void list_best(const float* scores, Index count, Index budget, float* spare, int32_t* output) {
  if (count <= budget) {
    std::iota(output, output + count, 0);
    std::fill(output + count, output + budget, -1);
    return;
  }
  std::copy_n(scores, count, spare);
  std::nth_element(spare, spare + count - budget, spare + count);
  const float bar = spare[count - budget];
  Index equals = std::count(spare + count - budget, spare + count, bar);
  for (Index j = 0, listed = 0; listed < budget; j++) {
    output[listed] = static_cast<int32_t>(j);
    listed += scores[j] > bar || (scores[j] == bar && equals-- > 0);
  }
}

// Takes a few tokens of one row at a time, so that only their scores are ever held.
void select_keys(const IndexerArgs& call) {
  const Index *rows = call.distant.rows, *counts = call.distant.counts;
  const Index most = round_up(*std::max_element(counts, counts + call.tokens), 64);
  const Index tile = std::min(call.tokens, std::clamp<Index>(512 / call.heads, 1, 64));
  const Index depth = round_up(call.head_size, 16), shared = tile * (call.heads * depth + most);
  const Index own_size = std::max(most, (depth + tile * call.heads) * PANEL);
  const int threads = team_size(call.threads, call.tokens * call.heads * depth * (most - call.budget));
  float* memory = scratch(shared + threads * own_size);
  const Floats queries{memory, depth, 1}, scores{queries.at(tile * call.heads), most, 1};

  in_parallel(threads, [&](Worker worker) {
    float* own = memory + shared + worker.id * own_size;
    for (Index token = 0, count; token < call.tokens; token += count) {
      for (count = 1; count < std::min(tile, call.tokens - token) && rows[token + count] == rows[token];)
        count++;
      const Index keys = *std::max_element(counts + token, counts + token + count);
      if (keys > call.budget) {
        const Index heads = count * call.heads, panels = ceil_div(keys, PANEL);
        for (Index r = worker.begin(heads); r < worker.end(heads); r++)
          widen(call.query.dtype, queries.at(r), call.query.at(token * call.heads + r), call.head_size);
        worker.wait_for_team();
        for (Index p = worker.begin(panels); p < worker.end(panels); p++)
          score_panel(call, token, count, p * PANEL, keys, queries, scores, own);
        worker.wait_for_team();
      }
      for (Index t = worker.begin(count); t < worker.end(count); t++)
        list_best(scores.at(t), counts[token + t], call.budget, own, call.output + (token + t) * call.budget);
    }
  });
}

// The distant keys have the dtype and the heads of the near ones.
struct SparseAttentionArgs : Call {
  AttentionArgs near{{in}};
  Index tokens = near.paging.batch * near.paging.tokens;
  Distant distant{
      {in}, tokens, in.heads("distant_key", near.page_dtype, {0, 0, near.kv_heads, near.head_size})};
  Strided distant_value =
      in.heads("distant_value", near.page_dtype,
               {distant.key.shape[0], distant.key.shape[1], near.kv_heads, near.value_size});
  Index window = in.integer("near_window");
  // A token's row lists blocks of `block_size` distant keys. Without it, the token sees all of them.
  Rows chosen = read_chosen();
  Index block_size = in.integer("block_size");

  Rows read_chosen() const {
    const Rows found = in.optional().rows("chosen", Dtype::int32);
    in.require(!found.data || found.count >= tokens, "each token needs a row of chosen keys");
    return found;
  }
};

// Every key that a tile is given stands at its one token's own position, so the softmax hides none.
template <class Softmax>
void walk_sparse(const SparseAttentionArgs& call, const Tile& tile, Softmax& softmax) {
  const AttentionArgs& near = call.near;
  const Distant& distant = call.distant;
  const Index own = tile.key_end - 1, token = token_at(near.paging, tile.sequence, own);
  KeyQueue queue(softmax, false);
  const auto add = [&](const Strided& key, const Strided& value, std::pair<Index, Index> place) {
    const auto [page, slot] = place;
    queue.add({key.at(page, slot, tile.kv_head), 0}, {value.at(page, slot, tile.kv_head), 0}, own, 1);
  };
  const auto add_distant = [&](Index begin, Index end) {
    for (Index j = std::max<Index>(begin, 0); j < std::min(end, distant.counts[token]); j++)
      add(distant.key, call.distant_value, distant.locate(distant.rows[token], j));
  };

  softmax.load_queries(near.query);
  for (Index position = tile.key_begin; position < tile.key_end; position++) {
    const auto place = near.paging.locate(tile.sequence, position);
    if (!near.mask || near.mask[place.first * near.paging.page_size + place.second])
      add(near.key, near.value, place);
  }
  if (!call.chosen.data) add_distant(0, distant.counts[token]);
  for (Index k = 0; k < call.chosen.width; k++) {
    const Index first = reinterpret_cast<int32_t*>(call.chosen.at(token))[k] * call.block_size;
    add_distant(first, first + call.block_size);
  }
  queue.finish();
  softmax.finish();
}

// A tile is some heads of one token. A decode step has few, so it takes fewer heads to keep all threads busy.
inline std::vector<Tile> cut_by_token(const SparseAttentionArgs& call) {
  const AttentionArgs& near = call.near;
  const Index group = near.heads / near.kv_heads;
  const Index each = near.paging.sequences * near.paging.tokens * near.heads / near.threads;
  const Index most = std::min(QUERY_ROWS, round_up(std::max<Index>(each, 1), 4));
  const Index rows_alone = std::min(group, near.heads / near.threads);
  std::vector<Tile> tiles;
  for (Index number = 0; number < near.paging.sequences; number++) {
    const Sequence sequence = near.paging.sequence(number);
    for (Index kv_head = 0; kv_head < near.kv_heads; kv_head++) {
      for (Index position = sequence.first_new; position < sequence.end; position++) {
        const Index begin = std::max(sequence.begin, position + 1 - call.window);
        for (Index row = 0; row < group; row += most) {
          tiles.push_back({sequence, number, kv_head, group, position * group + row,
                           std::min(most, group - row), begin, position + 1, true, rows_alone});
        }
      }
    }
  }
  return tiles;
}

template <class T>
void attend_sparse_as(const SparseAttentionArgs& call) {
  const AttentionArgs& near = call.near;
  const std::vector<Tile> tiles = cut_by_token(call);
  const Index count = tiles.size(), keys = call.window + call.distant.counts[0];
  const int threads = team_size(near.threads, count * (keys + count) * near.head_size * tiles[0].rows);
  const Index own_size = softmax_scratch_size(near) + RunningSoftmax::size(near, QUERY_ROWS);
  float* memory = scratch(threads * own_size);
  Queue queue;
  in_parallel(threads, [&](Worker worker) {
    float* own = memory + worker.id * own_size;
    const RunningSoftmax running(near, own + softmax_scratch_size(near));
    for (Index task; (task = queue.take()) < count;) {
      const Tile& tile = tiles[task];
      const Index token = token_at(near.paging, tile.sequence, tile.key_end - 1);
      with_softmax<T>(near, tile, tile.key_end - tile.key_begin + call.distant.counts[token], running, own,
                      [&](auto&& softmax) { walk_sparse(call, tile, softmax); });
      write_output(near, tile, running);
    }
  });
}

void attend_sparse(const SparseAttentionArgs& call) {
  with_type(call.near.page_dtype, [&](auto type) { attend_sparse_as<decltype(type)>(call); });
}

}  // namespace
