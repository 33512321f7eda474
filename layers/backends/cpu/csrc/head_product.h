// One matrix per head, read where it lies in a larger weight: latent attention's absorbed expansions.

struct HeadProduct : Call {
  Dtype dtype = in.dtype("dtype"), weight_dtype = in.dtype("weight_dtype");
  Heads input = in.heads("input", dtype);           // [1, tokens, heads, depth]
  Heads weight = in.heads("weight", weight_dtype);  // [1, rows, heads, columns]
  char* output = in.address("output");              // [tokens, heads, width], contiguous
  Index tokens = in.integer("tokens"), heads = in.integer("heads");
  Index depth = in.integer("depth"), width = in.integer("width");
  bool transposed = in.flag("transposed");  // a matrix is [width, depth] rather than [depth, width]
  int threads = in.threads();
};

template <class T>
void multiply_head(const HeadProduct& call, Index head, Floats input, Floats product, Index rows) {
  const Stored weight{call.weight.at(0, 0, head), call.weight.token};
  if (call.transposed) return dot_products<T>(input, weight, product, rows, call.width, call.depth);
  std::fill_n(product.data, rows * product.row, 0.0f);
  for (Index k = 0; k < call.depth; k += STRIP) {  // a few rows at a time, to read them nearly in order
    const Index depth = std::min(STRIP, call.depth - k);
    add_products<T>(input.from(0, k), weight.from(k), product, rows, depth, call.width, STRIP);
  }
}

void multiply_heads(const HeadProduct& call) {
  const Index depth = round_up(call.depth, 16), width = round_up(call.width, 16);
  const int threads = team_size(call.threads, call.tokens * call.heads * depth * width);
  float* memory = scratch(threads * FEW_ROWS * (depth + width));
  in_parallel(threads, [&](Worker worker) {
    const Floats input{memory + worker.id * FEW_ROWS * (depth + width), depth, 1};
    const Floats product{input.at(FEW_ROWS), width, 1};
    for (Index head = worker.begin(call.heads); head < worker.end(call.heads); head++) {
      for (Index first = 0; first < call.tokens; first += FEW_ROWS) {
        const Index rows = std::min(FEW_ROWS, call.tokens - first);
        for (Index r = 0; r < rows; r++)
          widen(call.dtype, input.at(r), call.input.at(0, first + r, head), call.depth);
        with_type(call.weight_dtype,
                  [&](auto type) { multiply_head<decltype(type)>(call, head, input, product, rows); });
        for (Index r = 0; r < rows; r++) {
          char* output = call.output + ((first + r) * call.heads + head) * call.width * size_of(call.dtype);
          narrow(call.dtype, output, product.at(r), call.width);
        }
      }
    }
  });
}
