// One matrix per head, read where it lies in a larger weight: latent attention's absorbed expansions.

struct HeadProduct : Call {
  Dtype dtype = in.dtype("dtype");
  Heads input = in.heads("input", dtype);  // [1, tokens, heads, depth]
  Weight weight = in.weights("weight").at(0);
  char* output = in.address("output");  // [tokens, heads, width], contiguous
  Index tokens = in.integer("tokens"), heads = in.integer("heads");
  Index depth = in.integer("depth"), width = in.integer("width");
  Index share = in.integer("share"), first = in.integer("first");  // a head's rows, and its matrix's first
  bool transposed = in.flag("transposed");  // a matrix is [width, depth] rather than [depth, width]
  int threads = in.threads();
};

void multiply_heads(const HeadProduct& call) {
  const Index depth = padded_row(call.depth), width = padded_row(call.width);
  const Index columns = call.transposed ? call.depth : call.width;
  const Index own_size = FEW_ROWS * (depth + width) + Workspace{FEW_ROWS, columns}.size();
  const int threads = team_size(call.threads, call.tokens * call.heads * call.depth * call.width);
  float* memory = scratch(threads * own_size);
  in_parallel(threads, [&](Worker worker) {
    const Floats input{memory + worker.id * own_size, depth, 1}, product{input.at(FEW_ROWS), width, 1};
    for (Index head = worker.begin(call.heads); head < worker.end(call.heads); head++) {
      for (Index first = 0; first < call.tokens; first += FEW_ROWS) {
        const Index rows = std::min(FEW_ROWS, call.tokens - first);
        for (Index r = 0; r < rows; r++)
          load_input(call.dtype, input.at(r), call.input.at(0, first + r, head), call.depth);
        Workspace space{rows, columns, product.at(FEW_ROWS)};
        with_rows(call.weight, head * call.share + call.first, space, [&](const auto& matrix) {
          if (call.transposed) return matrix.multiply_few(input, product, rows, call.width);
          std::fill_n(product.data, rows * product.row, 0.0f);
          matrix.add_rows(input, product, rows, call.depth);
        });
        for (Index r = 0; r < rows; r++) {
          char* output = call.output + ((first + r) * call.heads + head) * call.width * size_of(call.dtype);
          narrow(call.dtype, output, product.at(r), call.width);
        }
      }
    }
  });
}
