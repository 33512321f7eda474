// Window attention: cuts the work into tiles, walks each tile's keys, and writes the output.
//
// In a step, a token's bits depend neither on the step's other tokens nor on other sequences. Rounded inputs
// in the next product would magnify any difference, and draft tokens would then change the answer.
#pragma once

#include "attention/args.h"
#include "attention/online_softmax.h"
#include "core/threads.h"

namespace {

constexpr Index KEYS_PER_SPLIT = 128;  // at least

// Splits are laid out over this many keys, so they move only now and then as a sequence grows.
constexpr Index settled(Index keys) { return keys / 32 * 32; }

// Says whether so many tiles are too few to keep the threads level.
inline bool is_uneven(Index tiles, int threads) { return tiles < 4 * threads && tiles % threads != 0; }

inline void add_tiles(const AttentionArgs& call, Index number, Index kv_head, std::vector<Tile>& tiles) {
  const Sequence sequence = call.paging.sequence(number);
  const Index group = call.heads / call.kv_heads, end = sequence.end * group;
  const auto key_begin = [&](Index position) { return std::max(sequence.begin, position - call.behind); };
  const auto key_end = [&](Index position) {
    return std::max(key_begin(position), std::min(position + call.ahead + 1, sequence.end));
  };
  // The tokens of a step share a tile only if their keys fall into the same splits and blocks.
  const auto layout = [&](Index position) {
    return std::pair(key_begin(position), settled(key_end(position) - key_begin(position)));
  };
  for (Index row = sequence.first_new * group, stop; row < end; row = stop) {
    stop = std::min(row + QUERY_ROWS, end);
    const Index first = position_of(row, group);
    for (Index next = first + 1; is_step(sequence) && next * group < stop; next++) {
      if (layout(next) != layout(first)) stop = next * group;
    }
    tiles.push_back({sequence, number, kv_head, group, row, stop - row, key_begin(first),
                     key_end(position_of(stop - 1, group)), true, group});
  }
}

inline std::vector<Tile> cut_into_tiles(const AttentionArgs& call) {
  std::vector<Tile> tiles;
  for (Index number = 0; number < call.paging.sequences; number++) {
    for (Index kv_head = 0; kv_head < call.kv_heads; kv_head++) add_tiles(call, number, kv_head, tiles);
  }
  return tiles;
}

// Counts the parts into which the keys of one of so many `tiles` are split. A step's are those of one token.
inline Index count_splits(const AttentionArgs& call, const Tile& tile, Index tiles) {
  if (is_step(tile.sequence)) tiles = call.kv_heads * ceil_div(tile.group, QUERY_ROWS);
  if (!is_uneven(tiles, call.threads)) return 1;
  return std::clamp<Index>((tile.key_end - tile.key_begin) / KEYS_PER_SPLIT, 1, call.threads);
}

inline Tile split_of(Tile tile, Index split, Index splits) {
  const Index begin = tile.key_begin, keys = settled(tile.key_end - begin);
  tile.key_begin = begin + keys * split / splits;
  if (split + 1 < splits) tile.key_end = begin + keys * (split + 1) / splits;
  tile.first_split = split == 0;
  return tile;
}

// Takes keys one by one, wherever they lie, and passes them on in blocks once it knows what follows.
template <class Softmax>
class KeyQueue {
 public:
  KeyQueue(Softmax& softmax, bool kept) : softmax_(softmax), kept_(kept) {}

  // Adds `count` keys at consecutive positions and slots.
  void add(Stored key, Stored value, Index position, Index count) {
    for (Index done = 0; done < count;) {
      const Index first = count_, taken = std::min(count - done, ROOM - first);
      for (Index j = 0; j < taken; j++) {
        keys_[first + j] = key.at(done + j);
        values_[first + j] = value.at(done + j);
        positions_[first + j] = position + done + j;
      }
      done += taken;
      if ((count_ += taken) == ROOM) pass_block();
    }
  }

  void finish() {
    while (count_ > 0) {
      std::fill(keys_ + count_, keys_ + ROOM, keys_[count_ - 1]);
      std::fill(values_ + count_, values_ + ROOM, values_[count_ - 1]);
      pass_block();
    }
  }

 private:
  void pass_block() {
    const Index passed = std::min(count_, KEY_BLOCK);
    softmax_.absorb({{keys_}, {values_}, positions_, passed, kept_});
    count_ -= passed;
    std::copy_n(keys_ + passed, count_, keys_);
    std::copy_n(values_ + passed, count_, values_);
    std::copy_n(positions_ + passed, count_, positions_);
  }

  static constexpr Index ROOM = KEY_BLOCK + LISTED_AHEAD;
  Softmax& softmax_;
  const bool kept_;
  const char *keys_[ROOM], *values_[ROOM];
  Index positions_[ROOM], count_ = 0;
};

// Masked keys are stepped over rather than given zero weight, so even a NaN there has no effect.
template <class Softmax>
void walk_keys(const AttentionArgs& call, const Tile& tile, Softmax& softmax) {
  const auto rows_from = [&](const Strided& source, Index page, Index slot) {
    return Stored{source.at(page, slot, tile.kv_head), source.strides[1]};
  };
  softmax.load_queries(call.query);
  KeyQueue near(softmax, false);
  for (Index position = tile.key_begin; position < tile.key_end;) {
    const auto [page, slot] = call.paging.locate(tile.sequence, position);
    Index count = std::min(tile.key_end - position, call.paging.page_size - slot);
    if (call.mask) {
      const bool* real = call.mask + page * call.paging.page_size + slot;
      count = std::find(real, real + count, false) - real;
    }
    near.add(rows_from(call.key, page, slot), rows_from(call.value, page, slot), position, count);
    position += std::max<Index>(count, 1);
  }
  near.finish();
  if (call.kept > 0 && tile.first_split) {
    softmax.load_queries(call.kept_query);
    KeyQueue kept(softmax, true);
    const Index* positions = call.kept_positions_of(tile.number);
    const Index row = call.kept_rows ? call.kept_rows[tile.number] : tile.number;
    for (Index k = 0; k < call.kept && positions[k] < tile.sequence.end; k++)
      kept.add(rows_from(call.kept_key, row, k), rows_from(call.kept_value, row, k), positions[k], 1);
    kept.finish();
  }
  softmax.finish();
}

// Two inlined copies might fuse different products with the sums.
__attribute__((noinline)) inline void merge(const Tile& tile, RunningSoftmax into, RunningSoftmax other) {
  for (Index r = 0; r < tile.rows; r++) {
    const float peak = std::max(into.peak[r], other.peak[r]);
    const float ours = std::exp(into.peak[r] - peak), theirs = std::exp(other.peak[r] - peak);
    into.peak[r] = peak;
    into.sum[r] = into.sum[r] * ours + other.sum[r] * theirs;
    for (Index i = 0; i < into.values.row; i += LANES) {
      vec(into.values.at(r, i)) = vec(into.values.at(r, i)) * ours + vec(other.values.at(r, i)) * theirs;
    }
  }
}

// Returns the number of a tile's row among those of the output.
inline Index output_row(const AttentionArgs& call, const Tile& tile, Index r) {
  return (tile.sequence.batch * call.paging.tokens + tile.token(r)) * call.heads + tile.head(r);
}

// The result is infinite for a row that sees no key, so that every weight recomputed from it is zero.
inline float log_sum(float peak, float sum, float sink) {
  if (sum == 0 || sink == INFINITY) return INFINITY;
  const float top = std::max(peak, sink);
  return top + std::log(sum * std::exp(peak - top) + std::exp(sink - top));
}

inline void write_output(const AttentionArgs& call, const Tile& tile, RunningSoftmax running) {
  const Dtype dtype = call.log_sums ? Dtype::float32 : call.dtype;
  for (Index r = 0; r < tile.rows; r++) {
    const float peak = running.peak[r], sum = running.sum[r];
    const float sink = call.sinks ? call.sinks[tile.head(r)] : HIDDEN;
    const float scale = sum == 0 ? 0.0f : 1.0f / (call.sinks ? sum + std::exp(sink - peak) : sum);
    for (Index i = 0; i < call.value_size; i += LANES) vec(running.values.at(r, i)) *= scale;
    const Index row = output_row(call, tile, r);
    narrow(dtype, call.output + row * call.value_size * size_of(dtype), running.values.at(r),
           call.value_size);
    if (call.log_sums) call.log_sums[row] = log_sum(peak, sum, sink);
  }
}

template <class T>
void attend_as(const AttentionArgs& call) {
  const std::vector<Tile> tiles = cut_into_tiles(call);
  const Index count = tiles.size();
  const auto splits_of = [&](const Tile& tile) { return count_splits(call, tile, count); };
  Index work = 0, most_splits = 1, most_rows = 0;
  for (const Tile& tile : tiles) {
    work += tile.rows * (tile.key_end - tile.key_begin + call.kept) * call.head_size;
    most_splits = std::max(most_splits, splits_of(tile));
    most_rows = std::max(most_rows, tile.rows);
  }
  const int threads = team_size(call.threads, work);
  // With few tiles, each split is a task. Otherwise a worker takes a tile's splits one after another.
  const bool by_split = most_splits > 1 && is_uneven(count, threads);
  const Index tasks = by_split ? count * most_splits : count;

  const Index own_size = softmax_scratch_size(call), running_size = RunningSoftmax::size(call, most_rows);
  float* memory = scratch(threads * own_size + (by_split ? tasks : 2 * threads) * running_size);
  const auto running_at = [&](Index i) {
    return RunningSoftmax(call, memory + threads * own_size + i * running_size);
  };
  // Each worker starts on the same keys at every decode step, so a short window stays in its core's cache.
  // Whole tiles make up a single share, which hands them out in order.
  Shares shares(tasks, by_split ? threads : 1);

  in_parallel(threads, [&](Worker worker) {
    const auto run_split = [&](const Tile& whole, Index split, RunningSoftmax running) {
      const Tile tile = split_of(whole, split, splits_of(whole));
      with_softmax<T>(call, tile, whole.key_end - whole.key_begin, running, memory + worker.id * own_size,
                      [&](auto&& softmax) { walk_keys(call, tile, softmax); });
    };
    shares.work(worker, [&](Index task) {
      const Tile& tile = tiles[by_split ? task / most_splits : task];
      const Index first = by_split ? task % most_splits : 0;
      const Index end = by_split ? std::min(first + 1, splits_of(tile)) : splits_of(tile);
      const RunningSoftmax running = running_at(by_split ? task : 2 * worker.id);
      for (Index split = first; split < end; split++) {
        const RunningSoftmax own = split == first ? running : running_at(2 * worker.id + 1);
        run_split(tile, split, own);
        if (split > first) merge(tile, running, own);
      }
      if (!by_split) write_output(call, tile, running);
    });
  });
  for (Index i = 0; by_split && i < count; i++) {
    for (Index split = 1; split < splits_of(tiles[i]); split++)
      merge(tiles[i], running_at(i * most_splits), running_at(i * most_splits + split));
    write_output(call, tiles[i], running_at(i * most_splits));
  }
}

void attend(const AttentionArgs& call) {
  with_type(call.page_dtype, [&](auto type) { attend_as<decltype(type)>(call); });
}

}  // namespace
