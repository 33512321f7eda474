// The rotation of queries and keys, in one pass over both.
#pragma once

#include "bindings/launch.h"
#include "core/bfloat16.h"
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

struct Rotated {
  Vec x, y;
};

INLINE Rotated rotated(Vec x, Vec y, Vec cos, Vec sin) { return {x * cos - y * sin, y * cos + x * sin}; }

// Widening bfloat16 channels in order, and narrowing them again, takes longer than their memory does. So this
// rotates the even and the odd channels where they lie in their words. It covers only whole vectors.
template <bool interleaved>
struct WordRotation {
  static constexpr Index STEP = interleaved ? LANES : 2 * LANES;  // pairs
  Index pairs;
  float* angles;  // one token's cosines and then its sines, in the order of the lanes
  Index covered = pairs / STEP * STEP;

  void load_angles(float* to, const char* from) const {
    const auto at = [&](Index i) __attribute__((always_inline)) {
      const Vec x = Float32::load(from + 4 * i);
      return x == x ? x : splat(NAN);  // as `join_halves` needs it
    };
    for (Index i = 0; i < covered; i += STEP) {
      if constexpr (interleaved) {
        vec(to + i) = at(i);
      } else {
        const Vec first = at(i), second = at(i + LANES);
        vec(to + i) = shuffle<Pick::evens>(first, second);
        vec(to + i + LANES) = shuffle<Pick::odds>(first, second);
      }
    }
  }

  void set_token(const char* cos, const char* sin) const {
    load_angles(angles, cos), load_angles(angles + covered, sin);
  }

  INLINE void rotate(const char* input, char* output) const {
    const float *cos = angles, *sin = angles + covered;
    for (Index i = 0; i < covered; i += STEP) {
      if constexpr (interleaved) {
        const Vec words = Float32::load(input + 4 * i);
        const auto [x, y] = rotated(low_halves(words), high_halves(words), vec(cos + i), vec(sin + i));
        Float32::store(output + 4 * i, join_halves(x, y));
      } else {
        const Vec x = Float32::load(input + 2 * i), y = Float32::load(input + 2 * (pairs + i));
        const Rotated even = rotated(low_halves(x), low_halves(y), vec(cos + i), vec(sin + i));
        const Rotated odd =
            rotated(high_halves(x), high_halves(y), vec(cos + i + LANES), vec(sin + i + LANES));
        Float32::store(output + 2 * i, join_halves(even.x, odd.x));
        Float32::store(output + 2 * (pairs + i), join_halves(even.y, odd.y));
      }
    }
  }
};

// Rotates the pairs from `first` on.
template <class T, bool interleaved>
INLINE void rotate_head(const char* input, char* output, const char* cos, const char* sin, Index first,
                        Index pairs) {
  const Index second = pairs * T::size;
  for (Index i = first; i < pairs; i += LANES) {
    const Vec c = load<Float32>(cos, i, pairs), s = load<Float32>(sin, i, pairs);
    if constexpr (interleaved) {
      const Vec low = load<T>(input, 2 * i, 2 * pairs), high = load<T>(input, 2 * i + LANES, 2 * pairs);
      const auto [x, y] = rotated(shuffle<Pick::evens>(low, high), shuffle<Pick::odds>(low, high), c, s);
      store<T>(output, 2 * i, 2 * pairs, shuffle<Pick::zip_low>(x, y));
      store<T>(output, 2 * i + LANES, 2 * pairs, shuffle<Pick::zip_high>(x, y));
    } else {
      const auto [x, y] = rotated(load<T>(input, i, pairs), load<T>(input + second, i, pairs), c, s);
      store<T>(output, i, pairs, x);
      store<T>(output + second, i, pairs, y);
    }
  }
}

template <class T, bool interleaved>
void rotate_tokens(const RotaryArgs call, Index begin, Index end, float* memory) {
  const Index pairs = call.rotary_dim / 2;
  const WordRotation<interleaved> words{std::is_same_v<T, BFloat16> ? pairs : 0, memory};
  const Index head_bytes = call.head_size * T::size, rotated_bytes = call.rotary_dim * T::size;
  const Index* positions = reinterpret_cast<Index*>(call.positions.data);
  for (Index token = begin; token < end; token++) {
    const Index b = token / call.tokens, t = token % call.tokens, place = b * call.rows_per_batch + t;
    const Index row = (positions ? positions[place] : call.first_row + place) * call.rotary_dim * 4;
    const char *cos = call.cos.data + row, *sin = call.sin.data + row;
    words.set_token(cos, sin);
    for (const RotaryArgs::Operand& operand : call.operands) {
      const bool in_place = operand.output == operand.input.data;
      for (Index h = 0; h < operand.heads; h++) {
        char* input = operand.input.at(b, t, h);
        char* output = in_place ? input : operand.output + (token * operand.heads + h) * head_bytes;
        prefetch(input + ROTARY_LEAD, head_bytes);
        words.rotate(input, output);
        rotate_head<T, interleaved>(input, output, cos, sin, words.covered, pairs);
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
  const int threads = team_size(call.threads, work);
  const Index own_size = round_up(call.rotary_dim, 16);
  float* memory = scratch(threads * own_size);
  in_parallel(threads, [&](Worker worker) {
    with_type(call.dtype, [&](auto type) {
      using T = decltype(type);
      const auto rotate_some = call.interleaved ? rotate_tokens<T, true> : rotate_tokens<T, false>;
      rotate_some(call, worker.begin(tokens), worker.end(tokens), memory + worker.id * own_size);
    });
  });
}

}  // namespace
