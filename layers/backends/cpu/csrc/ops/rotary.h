// The rotation of queries and keys, in one pass over both.

constexpr Index ROTARY_LEAD = 8192;  // bytes to read ahead by

struct Rotation : Call {
  struct Operand {
    Heads input;
    char* output;  // contiguous, unless it is the input
    Index heads;
  };
  Dtype dtype = in.dtype("dtype");
  Operand operands[2] = {{in.heads("query", dtype), in.address("query_output"), in.integer("query_heads")},
                         {in.heads("key", dtype), in.address("key_output"), in.integer("key_heads")}};
  const char *cos = in.address("cos"), *sin = in.address("sin");  // float32 [rows, rotary_dim]
  const Index* positions = in.array<Index>("positions");  // each token's row; null if they are in order
  Index batch = in.integer("batch"), tokens = in.integer("tokens");
  Index rows_per_batch = in.integer("rows_per_batch");  // 0 if the whole batch shares its rows
  Index head_size = in.integer("head_size"), rotary_dim = in.integer("rotary_dim");
  bool interleaved = in.flag("interleaved");
  int threads = in.threads();
};

template <class T, bool interleaved>
INLINE void rotate_head(const char* input, char* output, const char* cos, const char* sin, Index pairs) {
  const Index second = pairs * T::size;
  for (Index i = 0; i < pairs; i += LANES) {
    const Vec c = load<Float32>(cos, i, pairs), s = load<Float32>(sin, i, pairs);
    if constexpr (interleaved) {
      const Vec low = load<T>(input, 2 * i, 2 * pairs), high = load<T>(input, 2 * i + LANES, 2 * pairs);
      const Vec x = shuffle<Pick::evens>(low, high), y = shuffle<Pick::odds>(low, high);
      const Vec u = x * c - y * s, v = y * c + x * s;
      store<T>(output, 2 * i, 2 * pairs, shuffle<Pick::zip_low>(u, v));
      store<T>(output, 2 * i + LANES, 2 * pairs, shuffle<Pick::zip_high>(u, v));
    } else {
      const Vec x = load<T>(input, i, pairs), y = load<T>(input + second, i, pairs);
      store<T>(output, i, pairs, x * c - y * s);
      store<T>(output + second, i, pairs, y * c + x * s);
    }
  }
}

template <class T, bool interleaved>
void rotate_tokens(const Rotation call, Index begin, Index end) {
  const Index head_bytes = call.head_size * T::size, turned_bytes = call.rotary_dim * T::size;
  for (Index token = begin; token < end; token++) {
    const Index b = token / call.tokens, t = token % call.tokens, place = b * call.rows_per_batch + t;
    const Index row = (call.positions ? call.positions[place] : place) * call.rotary_dim * 4;
    for (const Rotation::Operand& operand : call.operands) {
      const bool in_place = operand.output == operand.input.data;
      for (Index h = 0; h < operand.heads; h++) {
        char* input = operand.input.at(b, t, h);
        char* output = in_place ? input : operand.output + (token * operand.heads + h) * head_bytes;
        prefetch(input + ROTARY_LEAD, head_bytes);
        rotate_head<T, interleaved>(input, output, call.cos + row, call.sin + row, call.rotary_dim / 2);
        if (!in_place && turned_bytes < head_bytes) {
          std::memcpy(output + turned_bytes, input + turned_bytes, head_bytes - turned_bytes);
        }
      }
    }
  }
}

void rotate(const Rotation& call) {
  const Index tokens = call.batch * call.tokens;
  const Index work = tokens * (call.operands[0].heads + call.operands[1].heads) * call.head_size;
  in_parallel(team_size(call.threads, work), [&](Worker worker) {
    with_type(call.dtype, [&](auto type) {
      using T = decltype(type);
      const auto turn = call.interleaved ? rotate_tokens<T, true> : rotate_tokens<T, false>;
      turn(call, worker.begin(tokens), worker.end(tokens));
    });
  });
}
