// The arguments that the attention kernels share.
#pragma once

#include "attention/paging.h"
#include "bindings/launch.h"

namespace {

constexpr Index WIDEST_WINDOW = Index{1}
                                << 40;  // It exceeds any length, yet is safe to multiply by the heads.

struct AttentionArgs : Call {
  Strided query = in.heads("query", FLOATS);
  Index heads = query.shape[2], head_size = query.shape[3];
  Strided key = in.heads("key", FLOATS, {0, 0, 0, head_size});
  Dtype dtype = query.dtype, page_dtype = key.dtype;
  Strided value = in.heads("value", page_dtype, {key.shape[0], key.shape[1], key.shape[2]});
  Index kv_heads = count_kv_heads(), value_size = value.shape[3];
  Paging paging{{in}, query.shape, key.shape};
  const bool* mask = paging.read_mask();
  // A backward pass needs each row's log-sum-exp. With them the output is in float32.
  Index output_rows = paging.batch * paging.tokens * heads;
  float* log_sums = in.optional().array<float>("log_sums", output_rows);
  char* output = in.rows("output", log_sums ? Dtype::float32 : dtype, output_rows* value_size).data;
  const float* sinks = in.optional().array<float>("sinks", heads);
  Rows slopes = read_slopes();  // ALiBi's, for all sequences or for each
  // The query at p sees keys p - behind to p + ahead. A window counts the query's own key, and 0 is none.
  Index window = read_window("window");
  Index behind = window > 0 ? window - 1 : paging.page_size * std::max<Index>(paging.table.width, 1);
  bool causal = in.flag("causal");
  Index ahead = read_ahead();
  float scale = in.real("scale"), softcap = in.optional().real("softcap");  // A cap of 0 is none.
  int threads = in.threads();

  // Each sequence has `kept` keep_first tokens at rising positions, in its own row unless `kept_rows` differ.
  Rows kept_positions = in.optional().rows("kept_positions", Dtype::int64);
  Index kept = kept_positions.width;
  const Index* kept_rows = in.optional().array<Index>("kept_rows", paging.sequences);
  Strided kept_query = in.optional(!kept).heads("kept_query", dtype, query.shape);
  Strided kept_key = read_kept("kept_key", head_size), kept_value = read_kept("kept_value", value_size);

  const Index* kept_positions_of(Index sequence) const {
    return reinterpret_cast<Index*>(kept_positions.at(sequence));
  }

  Index count_kv_heads() const {
    in.require(heads % key.shape[2] == 0, "the KV heads must divide the query heads");
    return key.shape[2];
  }

  float slope_of(Index sequence, Index head) const {
    return reinterpret_cast<float*>(slopes.at(slopes.count > 1 ? sequence : 0))[head];
  }

  Rows read_slopes() const {
    const Rows found = in.optional().rows("alibi_slopes", Dtype::float32);
    in.require(!found.data || (found.width == heads && (found.count == 1 || found.count >= paging.sequences)),
               "each head needs a slope, for all sequences or for each");
    return found;
  }

  Index read_window(const char* name) const { return std::min(in.optional().integer(name), WIDEST_WINDOW); }

  Index read_ahead() const {
    const Index own = read_window("window_ahead"), keys = own > 0 ? own : window;
    return causal ? 0 : keys > 0 ? keys - 1 : WIDEST_WINDOW;
  }

  Strided read_kept(const char* name, Index channels) const {
    in.require(!kept || kept_positions.count >= paging.sequences, "each sequence needs its kept positions");
    return in.optional(!kept).heads(name, page_dtype,
                                    {kept_rows ? 0 : paging.sequences, kept, kv_heads, channels});
  }
};

}  // namespace
