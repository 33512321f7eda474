// Sparse attention: the choice of each query's best distant keys, and one softmax over those and a window.

// Token t may see the first counts[t] keys of row rows[t]. Without a table, a row is one page.
struct Distant : Call {
  Dtype dtype = in.dtype("distant_dtype");
  Heads key = in.heads("distant_key", dtype), value = in.heads("distant_value", dtype);
  Index page_size = in.integer("distant_page_size"), table_width = in.integer("distant_table_width");
  const int32_t* table = in.array<int32_t>("distant_table");
  const Index *rows = in.array<Index>("rows"), *counts = in.array<Index>("counts");

  std::pair<Index, Index> locate(Index row, Index number) const {
    if (!table) return {row, number};
    return {table[row * table_width + number / page_size], number % page_size};
  }
};

struct Selection : Call {
  Distant distant{{in}};
  Dtype dtype = in.dtype("dtype");
  const char* query = in.address("query");            // [tokens, heads, head_size]
  const float* weights = in.array<float>("weights");  // [tokens, heads], or null
  int32_t* output = in.array<int32_t>("output");      // [tokens, budget]
  Index tokens = in.integer("tokens"), heads = in.integer("heads"), head_size = in.integer("head_size");
  Index budget = in.integer("budget");
  int threads = in.threads();
};

// Scores a panel of keys, from number `first` on, for the `count` tokens from `token` on.
inline void score_panel(const Selection& call, Index token, Index count, Index first, Index keys,
                        Floats queries, Floats scores, float* panel) {
  const Distant& distant = call.distant;
  const auto key_at = [&](Index i) {
    const auto [page, slot] = distant.locate(distant.rows[token], first + i);
    return distant.key.at(page, slot, 0);
  };
  with_type(distant.dtype, [&](auto type) {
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

// A few tokens of one row at a time, so that only their scores are ever held.
void select_keys(const Selection& call) {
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
        for (Index r = worker.begin(heads); r < worker.end(heads); r++) {
          const Index offset = (token * call.heads + r) * call.head_size * size_of(call.dtype);
          widen(call.dtype, queries.at(r), call.query + offset, call.head_size);
        }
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
struct SelectedAttention : Call {
  Attention near{{in}};
  Distant distant{{in}};
  Index window = in.integer("window");
  const int32_t* chosen = in.array<int32_t>("chosen");  // [tokens, listed]; null for all keys
  Index listed = in.integer("listed"), run = in.integer("run");
};

// Every key that a tile is given stands at its one token's own position, so the softmax hides none.
template <class Softmax>
void walk_selected(const SelectedAttention& call, const Tile& tile, Softmax softmax) {
  const Attention& near = call.near;
  const Distant& distant = call.distant;
  const Index own = tile.key_end - 1, token = token_at(near.paging, tile.sequence, own);
  KeyQueue queue(softmax, false);
  const auto add = [&](const Heads& key, const Heads& value, std::pair<Index, Index> place) {
    const auto [page, slot] = place;
    queue.add({key.at(page, slot, tile.kv_head), 0}, {value.at(page, slot, tile.kv_head), 0}, own, 1);
  };
  const auto add_distant = [&](Index begin, Index end) {
    for (Index j = std::max<Index>(begin, 0); j < std::min(end, distant.counts[token]); j++)
      add(distant.key, distant.value, distant.locate(distant.rows[token], j));
  };

  softmax.load_queries(near.query);
  for (Index position = tile.key_begin; position < tile.key_end; position++) {
    const auto place = near.paging.locate(tile.sequence, position);
    if (!near.mask || near.mask[place.first * near.paging.page_size + place.second])
      add(near.key, near.value, place);
  }
  if (!call.chosen) add_distant(0, distant.counts[token]);
  for (Index k = 0; k < call.listed; k++) {
    const Index first = call.chosen[token * call.listed + k] * call.run;
    add_distant(first, first + call.run);
  }
  queue.finish();
  softmax.finish();
}

// A tile is some heads of one token. A decode step has few, so it takes fewer heads to keep all threads busy.
inline std::vector<Tile> cut_by_token(const SelectedAttention& call) {
  const Attention& near = call.near;
  const Index group = near.heads / near.kv_heads;
  const Index each = near.paging.sequences * near.paging.tokens * near.heads / near.threads;
  const Index most = std::min(QUERY_ROWS, round_up(std::max<Index>(each, 1), 4));
  std::vector<Tile> tiles;
  for (Index number = 0; number < near.paging.sequences; number++) {
    const Sequence sequence = near.paging.sequence(number);
    for (Index kv_head = 0; kv_head < near.kv_heads; kv_head++) {
      for (Index position = sequence.first_new; position < sequence.end; position++) {
        const Index begin = std::max(sequence.begin, position + 1 - call.window);
        for (Index row = 0; row < group; row += most) {
          tiles.push_back({sequence, number, kv_head, group, position * group + row,
                           std::min(most, group - row), begin, position + 1, true});
        }
      }
    }
  }
  return tiles;
}

template <class T>
void attend_selected_as(const SelectedAttention& call) {
  const Attention& near = call.near;
  const std::vector<Tile> tiles = cut_by_token(call);
  const Index count = tiles.size(), keys = call.window + call.distant.counts[0];
  const int threads = team_size(near.threads, count * (keys + count) * near.head_size * tiles[0].rows);
  const Index own_size = softmax_scratch_size(near) + Totals::size(near, QUERY_ROWS);
  float* memory = scratch(threads * own_size);
  Queue queue;
  in_parallel(threads, [&](Worker worker) {
    float* own = memory + worker.id * own_size;
    const Totals totals(near, own + softmax_scratch_size(near));
    for (Index task; (task = queue.take()) < count;) {
      const Tile& tile = tiles[task];
      totals.clear();
      if (tile.rows <= FEW_QUERY_ROWS) {
        walk_selected(call, tile, FewRows<T>(near, tile, totals, own));
      } else {
        walk_selected(call, tile, ManyRows<T>(near, tile, totals, own));
      }
      write_output(near, tile, totals);
    }
  });
}

void attend_selected(const SelectedAttention& call) {
  with_type(call.near.page_dtype, [&](auto type) { attend_selected_as<decltype(type)>(call); });
}
