// RMS normalization.

// Contiguous rows.
struct Rows {
  Dtype dtype;
  const char* data;
  Index count, width;

  const char* at(Index r) const { return data + r * width * size_of(dtype); }
};

inline Rows read_rows(Arguments& in) {
  return {in.dtype("dtype"), in.address("input"), in.integer("rows"), in.integer("depth")};
}

struct Normalization : Call {
  Rows input = read_rows(in);
  Dtype weight_dtype = in.dtype("weight_dtype");
  const char* weight = in.address("weight");
  float epsilon = in.real("epsilon");
  char* output = in.address("output");
  int threads = in.threads();
};

template <class T, class W>
void normalize_row(const Normalization& call, Index r) {
  const Index width = call.input.width;
  const char *input = call.input.data + r * width * T::size, *weight = call.weight;
  char* output = call.output + r * width * T::size;
  Vec squares{};
  for (Index i = 0; i < width; i += LANES) squares += load<T>(input, i, width) * load<T>(input, i, width);
  const float scale = 1.0f / std::sqrt(sum_of(squares) / width + call.epsilon);
  for (Index i = 0; i < width; i += LANES)
    store<T>(output, i, width, load<T>(input, i, width) * scale * load<W>(weight, i, width));
}

void normalize(const Normalization& call) {
  const Index count = call.input.count;
  in_parallel(team_size(call.threads, count * call.input.width), [&](Worker worker) {
    with_types(call.input.dtype, call.weight_dtype, [&](auto type, auto weight_type) {
      for (Index r = worker.begin(count); r < worker.end(count); r++)
        normalize_row<decltype(type), decltype(weight_type)>(call, r);
    });
  });
}
