// Window attention: cuts the work into tiles, walks each tile's keys, and writes the output.

constexpr Index FEW_QUERY_ROWS = 24;
constexpr Index KEYS_PER_SPLIT = 128;  // at least

inline std::vector<Tile> cut_into_tiles(const Attention& call) {
  const Index group = call.heads / call.kv_heads;
  std::vector<Tile> tiles;
  for (Index sequence = 0; sequence < call.sequences; sequence++) {
    const Index begin = call.bounds ? call.bounds[sequence] : 0;
    const Index end = call.bounds ? call.bounds[sequence + 1] : call.length;
    const Index first_query = std::max(begin, call.length - call.queries);
    for (Index kv_head = 0; kv_head < call.kv_heads; kv_head++) {
      for (Index row = first_query * group; row < end * group; row += QUERY_ROWS) {
        const Index rows = std::min(QUERY_ROWS, end * group - row);
        const Index key_begin = std::max(begin, row / group - call.behind);
        const Index key_end = std::min(end, (row + rows - 1) / group + call.ahead + 1);
        tiles.push_back(
            {sequence, call.bounds ? 0 : sequence, kv_head, group, row, rows, key_begin, key_end, true});
      }
    }
  }
  return tiles;
}

// Masked keys are stepped over rather than given zero weight, so even a NaN there has no effect.
template <class Softmax>
void walk_keys(const Attention& call, const Tile& tile, Softmax softmax) {
  const auto rows_from = [&](const Heads& source, Index batch, Index slot) {
    return Stored{source.at(batch, slot, tile.kv_head), source.token};
  };
  softmax.load_queries(call.query);
  for (Index position = tile.key_begin; position < tile.key_end;) {
    const Index slot = position % call.slots;
    Index count = std::min({KEY_BLOCK, tile.key_end - position, call.slots - slot});
    if (call.mask) {
      const bool* real = call.mask + tile.batch * call.slots + slot;
      count = std::find(real, real + count, false) - real;
    }
    if (count > 0) {
      softmax.absorb({rows_from(call.key, tile.batch, slot), rows_from(call.value, tile.batch, slot),
                      position, count, false});
    }
    position += std::max<Index>(count, 1);
  }
  if (call.kept > 0 && tile.first_split) {
    softmax.load_queries(call.kept_query);
    const Index* positions = call.kept_positions + tile.sequence * call.kept;
    for (Index k = 0, count; k < call.kept && positions[k] >= 0; k += count) {
      count = 1;
      while (count < KEY_BLOCK && k + count < call.kept && positions[k + count] == positions[k] + count)
        count++;
      softmax.absorb({rows_from(call.kept_key, tile.sequence, k),
                      rows_from(call.kept_value, tile.sequence, k), positions[k], count, true});
    }
  }
  softmax.finish();
}

template <class T>
void accumulate(const Attention& call, const Tile& tile, Totals totals, float* memory) {
  totals.clear();
  if (tile.rows <= FEW_QUERY_ROWS) {
    walk_keys(call, tile, FewRows<T>(call, tile, totals, memory));
  } else {
    walk_keys(call, tile, ManyRows<T>(call, tile, totals, memory));
  }
}

inline void merge(const Tile& tile, Totals into, Totals other) {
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

template <class T>
void write_output(const Attention& call, const Tile& tile, Totals totals) {
  for (Index r = 0; r < tile.rows; r++) {
    const float sink = call.sinks ? std::exp(call.sinks[tile.head(r)] - totals.peak[r]) : 0.0f;
    const float scale = totals.sum[r] == 0 ? 0.0f : 1.0f / (totals.sum[r] + sink);
    const Index token = tile.batch * call.queries + tile.query_index(call, r);
    char* output = call.output + (token * call.heads + tile.head(r)) * call.value_size * T::size;
    for (Index i = 0; i < call.value_size; i += LANES) {
      store<T>(output, i, call.value_size, vec(totals.values.at(r, i)) * scale);
    }
  }
}

template <class T>
void attend_as(const Attention& call) {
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

  const Index own_size = softmax_scratch_size(call), totals_size = Totals::size(call, most_rows);
  float* memory = scratch(threads * own_size + (splits > 1 ? count * splits : threads) * totals_size);
  const auto totals_at = [&](Index i) { return Totals(call, memory + threads * own_size + i * totals_size); };
  Queue queue;

  in_parallel(threads, [&](Worker worker) {
    for (Index task; (task = queue.take()) < count * splits;) {
      Tile tile = tiles[task / splits];
      const Index split = task % splits, begin = tile.key_begin, keys = tile.key_end - begin;
      tile.key_begin = begin + keys * split / splits;
      tile.key_end = begin + keys * (split + 1) / splits;
      tile.first_split = split == 0;
      const Totals totals = totals_at(splits > 1 ? task : worker.id);
      accumulate<T>(call, tile, totals, memory + worker.id * own_size);
      if (splits == 1) write_output<T>(call, tile, totals);
    }
  });
  for (Index i = 0; splits > 1 && i < count; i++) {
    for (Index split = 1; split < splits; split++)
      merge(tiles[i], totals_at(i * splits), totals_at(i * splits + split));
    write_output<T>(call, tiles[i], totals_at(i * splits));
  }
}

void attend(const Attention& call) {
  with_type(call.dtype, [&](auto type) { attend_as<decltype(type)>(call); });
}
