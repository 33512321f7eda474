// RMS normalization, alone or as the first step of a projection.

// Row `r` of the input as floats in scratch memory, normalized if the call asks for it.
inline void load_row(const Rows& input, Index r, float* row) {
  const Index width = input.width;
  with_type(input.dtype,
            [&](auto type) { widen<decltype(type)>(row, input.data + r * width * type.size, width); });
  if (!input.norm_weight) return;
  Vec squares{};
  for (Index i = 0; i < width; i += LANES) squares += vec(row + i) * vec(row + i);
  const float scale = 1.0f / std::sqrt(sum_of(squares) / width + input.epsilon);
  with_type(input.norm_dtype, [&](auto type) {
    for (Index i = 0; i < width; i += LANES) {
      vec(row + i) = vec(row + i) * scale * load<decltype(type)>(input.norm_weight, i, width);
    }
  });
}

void normalize(const Normalization& call) {
  const Index count = call.input.count, width = call.input.width, padded = round_up(width, 16);
  const int threads = team_size(call.threads, count * width);
  float* memory = scratch(threads * padded);
  in_parallel(threads, [&](Worker worker) {
    float* row = memory + worker.id * padded;
    for (Index r = worker.begin(count); r < worker.end(count); r++) {
      load_row(call.input, r, row);
      with_type(call.input.dtype, [&](auto type) {
        char* output = call.output + r * width * type.size;
        for (Index i = 0; i < width; i += LANES) store<decltype(type)>(output, i, width, vec(row + i));
      });
    }
  });
}
