// Window attention: cuts the work into tiles, walks each tile's keys, and writes the output.
#pragma once

#include "attention/args.h"
#include "attention/online_softmax.h"
#include "core/threads.h"

namespace {

constexpr Index KEYS_PER_SPLIT = 128;  // at least

inline std::vector<Tile> cut_into_tiles(const AttentionArgs& call) {
  const Index group = call.heads / call.kv_heads;
  std::vector<Tile> tiles;
  for (Index number = 0; number < call.paging.sequences; number++) {
    const Sequence sequence = call.paging.sequence(number);
    const Index end = sequence.end * group;
    for (Index kv_head = 0; kv_head < call.kv_heads; kv_head++) {
      for (Index row = sequence.first_new * group; row < end; row += QUERY_ROWS) {
        const Index rows = std::min(QUERY_ROWS, end - row);
        const Index key_begin = std::max(sequence.begin, position_of(row, group) - call.behind);
        const Index last = position_of(row + rows - 1, group);
        const Index key_end = std::clamp(last + call.ahead + 1, key_begin, std::max(key_begin, sequence.end));
        tiles.push_back({sequence, number, kv_head, group, row, rows, key_begin, key_end, true});
      }
    }
  }
  return tiles;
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

inline void merge(const Tile& tile, RunningSoftmax into, RunningSoftmax other) {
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
  Index work = 0, most_keys = 0, most_rows = 0;
  for (const Tile& tile : tiles) {
    work += tile.rows * (tile.key_end - tile.key_begin + call.kept) * call.head_size;
    most_keys = std::max(most_keys, tile.key_end - tile.key_begin);
    most_rows = std::max(most_rows, tile.rows);
  }
  const int threads = team_size(call.threads, work);
  // A decode step has too few tiles to keep the threads level, so it splits the keys of each too.
  const bool uneven = count < 4 * threads && count % threads != 0;
  const Index splits = uneven ? std::clamp<Index>(most_keys / KEYS_PER_SPLIT, 1, threads) : 1;

  const Index own_size = softmax_scratch_size(call), running_size = RunningSoftmax::size(call, most_rows);
  float* memory = scratch(threads * own_size + (splits > 1 ? count * splits : threads) * running_size);
  const auto running_at = [&](Index i) {
    return RunningSoftmax(call, memory + threads * own_size + i * running_size);
  };
  // Each worker starts on the same keys at every decode step, so a short window stays in its core's cache.
  // Whole tiles make up a single share, which hands them out in order.
  Shares shares(count * splits, splits > 1 ? threads : 1);

  in_parallel(threads, [&](Worker worker) {
    shares.work(worker, [&](Index task) {
      Tile tile = tiles[task / splits];
      const Index split = task % splits, begin = tile.key_begin, keys = tile.key_end - begin;
      tile.key_begin = begin + keys * split / splits;
      tile.key_end = begin + keys * (split + 1) / splits;
      tile.first_split = split == 0;
      const RunningSoftmax running = running_at(splits > 1 ? task : worker.id);
      with_softmax<T>(call, tile, keys, running, memory + worker.id * own_size,
                      [&](auto&& softmax) { walk_keys(call, tile, softmax); });
      if (splits == 1) write_output(call, tile, running);
    });
  });
  for (Index i = 0; splits > 1 && i < count; i++) {
    for (Index split = 1; split < splits; split++)
      merge(tiles[i], running_at(i * splits), running_at(i * splits + split));
    write_output(call, tiles[i], running_at(i * splits));
  }
}

void attend(const AttentionArgs& call) {
  with_type(call.page_dtype, [&](auto type) { attend_as<decltype(type)>(call); });
}

}  // namespace
