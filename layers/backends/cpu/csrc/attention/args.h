// What the attention kernels are given.

struct Attention : Call {
  Paging paging{{in}};
  Dtype dtype = in.dtype("dtype"), page_dtype = in.dtype("page_dtype");
  Heads query = in.heads("query", dtype);
  Heads key = in.heads("key", page_dtype), value = in.heads("value", page_dtype);
  char* output = in.address("output");            // contiguous
  const bool* mask = in.array<bool>("mask");      // [pages, page_size], or null
  const float* sinks = in.array<float>("sinks");  // [heads], or null
  Index heads = in.integer("heads"), kv_heads = in.integer("kv_heads");
  Index head_size = in.integer("head_size"), value_size = in.integer("value_size");
  // The query at p sees keys p - behind to p + ahead.
  Index behind = in.integer("behind"), ahead = in.integer("ahead");
  bool causal = in.flag("causal");
  float scale = in.real("scale"), softcap = in.real("softcap");  // a cap of 0 is none
  Index kept = in.integer("kept");
  Heads kept_query = in.heads("kept_query", dtype);
  Heads kept_key = in.heads("kept_key", page_dtype), kept_value = in.heads("kept_value", page_dtype);
  const Index* kept_positions = in.array<Index>("kept_positions");  // [sequences, kept], rising
  const Index* kept_rows = in.array<Index>("kept_rows");  // each sequence's; null if they are in order
  int threads = in.threads();
  // For a backward pass: each row's log-sum-exp, or null. With them the output is in float32.
  float* log_sums = in.array<float>("log_sums");
};
