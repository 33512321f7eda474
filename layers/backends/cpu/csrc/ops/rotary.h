// The rotation of queries and keys, in one pass over both.
#pragma once

#include "bindings/launch.h"
#include "core/threads.h"
#include "gemm/microkernels.h"

namespace {

constexpr Index ROTARY_LEAD = 8192;  // bytes to read ahead by

struct RotaryArgs : Call {
  struct Operand {
    Strided input;  // [batch, tokens, heads, head_size]
    char* output;   // It is contiguous, unless it is the input.
    Index heads;
  };
  // The operands start with this many axes of tokens: [batch, tokens], [tokens], or none for one token.
  Index token_axes = in.integer("token_axes"), head_size = in.integer("head_size");
  Strided query = in.strided("query", FLOATS);
  Dtype dtype = query.dtype;
  Index batch = token_axes == 2 ? query.shape[0] : 1;
  Index tokens = token_axes == 2 ? query.shape[1] : token_axes == 1 ? query.shape[0] : 1;
  Operand operands[2] = {by_head(query, "query_output"),
                         by_head(in.optional().strided("key", dtype), "key_output")};
  // A token's row of the table is its position. Without positions, rows are in order from `first_row` on.
  Rows positions = in.optional().rows("positions", Dtype::int64, tokens);
  Index first_row = in.optional().integer("first_row");
  Rows cos = read_cos(), sin = in.rows("sin", Dtype::float32, cos.size());
  Index rotary_dim = cos.width, rows = positions.data ? positions.size() : cos.count - first_row;
  Index rows_per_batch = rows >= batch * tokens ? tokens : 0;  // It is 0 if the whole batch shares its rows.
  bool interleaved = in.flag("interleaved");
  int threads = in.threads();

  // An operand ends in [heads, head_size] or in [heads * head_size]. Without an output it is overwritten.
  Operand by_head(const Strided& x, const char* output_name) const {
    Index size = 1;
    for (int axis = 0; axis < x.axes; axis++) size *= x.shape[axis];
    char* output = in.optional().rows(output_name, dtype, size).data;
    if (!x.data) return {};
    in.require(0 <= token_axes && token_axes < std::min(x.axes, 3) && head_size > 0,
               "an operand needs channels");
    const Index heads = size / (batch * tokens * head_size), last = x.axes - 1, element = size_of(dtype);
    const bool flat = x.shape[last] == heads * head_size;
    in.require(std::equal(&x.shape[0], &x.shape[token_axes], &query.shape[0]) && x.strides[last] == element &&
                   (flat || (last > token_axes && x.shape[last] == head_size && x.shape[last - 1] == heads)),
               "an operand must have the query's tokens, and whole heads of adjacent channels");
    const Shape strides{x.strides[0], x.strides[token_axes == 2],
                        flat ? head_size * element : x.strides[last - 1]};
    return {{dtype, x.data, 4, {}, strides}, output ? output : x.data, heads};
  }

  Rows read_cos() const {
    const Rows table = in.rows("cos", Dtype::float32);
    in.require(
        table.width <= head_size && (positions.data || (0 <= first_row && first_row <= table.count - tokens)),
        "cos must have a row for each token, and be no wider than a head");
    return table;
  }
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
void rotate_tokens(const RotaryArgs call, Index begin, Index end) {
  const Index head_bytes = call.head_size * T::size, rotated_bytes = call.rotary_dim * T::size;
  const Index* positions = reinterpret_cast<Index*>(call.positions.data);
  for (Index token = begin; token < end; token++) {
    const Index b = token / call.tokens, t = token % call.tokens, place = b * call.rows_per_batch + t;
    const Index row = (positions ? positions[place] : call.first_row + place) * call.rotary_dim * 4;
    for (const RotaryArgs::Operand& operand : call.operands) {
      const bool in_place = operand.output == operand.input.data;
      for (Index h = 0; h < operand.heads; h++) {
        char* input = operand.input.at(b, t, h);
        char* output = in_place ? input : operand.output + (token * operand.heads + h) * head_bytes;
        prefetch(input + ROTARY_LEAD, head_bytes);
        rotate_head<T, interleaved>(input, output, call.cos.data + row, call.sin.data + row,
                                    call.rotary_dim / 2);
        if (!in_place && rotated_bytes < head_bytes) {
          std::memcpy(output + rotated_bytes, input + rotated_bytes, head_bytes - rotated_bytes);
        }
      }
    }
  }
}

void rotate(const RotaryArgs& call) {
  const Index tokens = call.batch * call.tokens;
  const Index work = tokens * (call.operands[0].heads + call.operands[1].heads) * call.head_size;
  in_parallel(team_size(call.threads, work), [&](Worker worker) {
    with_type(call.dtype, [&](auto type) {
      using T = decltype(type);
      const auto rotate_some = call.interleaved ? rotate_tokens<T, true> : rotate_tokens<T, false>;
      rotate_some(call, worker.begin(tokens), worker.end(tokens));
    });
  });
}

}  // namespace
