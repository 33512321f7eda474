// The gradients of window attention. The weights are recomputed from each row's log-sum-exp.
//
// A sequence's matrix of queries by keys is cut into squares. Those on one diagonal share no query and
// no key, so threads add to the gradients without locks. The diagonals run one by one, which fixes the order
// of every sum, whatever the number of threads.
#pragma once

#include "attention/forward.h"
#include "attention/online_softmax.h"
#include "core/threads.h"
#include "gemm/microkernels.h"

namespace {

constexpr Index SQUARE = 192;    // tokens along each side
constexpr Index BAND_ROWS = 48;  // the rows of a square whose weights are held at once

// Keys are not paged. The output of `forward` is in float32, and is read here, like its log sums.
struct AttentionBackwardArgs : Call {
  AttentionArgs forward = read_forward();
  Strided output_gradient =
      in.heads("output_gradient", forward.dtype,
               {forward.paging.batch, forward.paging.tokens, forward.heads, forward.value_size});
  const float* log_sum_gradient = in.optional().array<float>("log_sum_gradient", forward.output_rows);
  // The kernel writes here each row's output times its gradient, less the gradient of its log sum.
  float* expected = in.array<float>("expected", forward.output_rows);
  // It adds to these.
  Strided query = gradient_of(forward.query, "query_gradient"),
          key = gradient_of(forward.key, "key_gradient");
  Strided value = gradient_of(forward.value, "value_gradient");
  Strided kept_query = gradient_of(forward.kept_query, "kept_query_gradient");
  Strided kept_key = gradient_of(forward.kept_key, "kept_key_gradient");
  Strided kept_value = gradient_of(forward.kept_value, "kept_value_gradient");

  AttentionArgs read_forward() const {
    const AttentionArgs call{{in}};
    in.require(call.log_sums && !call.paging.table.data && !call.kept_rows && call.dtype == call.page_dtype,
               "the backward needs log sums, and keys that are not paged and have the query's dtype");
    return call;
  }

  Strided gradient_of(const Strided& operand, const char* name) const {
    return in.optional(!operand.data).heads(name, Dtype::float32, operand.shape);
  }
};

// c[rows, width] (+)= a[rows, depth] @ b[depth, width], where b and c are padded to whole vectors.
template <class Word>
void multiply_across(Floats a, Floats b, Floats c, Index rows, Index depth, Index width, bool add) {
  const auto columns = [&](Index i) { return Stored{reinterpret_cast<const char*>(b.at(0, i)), b.row * 4}; };
  Index i = 0;
  for (; i + PANEL <= width; i += PANEL) multiply<Word>(a, columns(i), c.from(0, i), rows, depth, add);
  for (; i < width; i += LANES) multiply<Word, 1>(a, columns(i), c.from(0, i), rows, depth, add);
}

INLINE void add_row(char* to, const float* from, Index count) {
  for (Index i = 0; i < count; i += LANES)
    store<Float32>(to, i, count, load<Float32>(to, i, count) + vec(from + i));
}

// Computes the gradients of one square. Lanes run along its keys, so only they are transposed, and only once.
// With `kept`, the square's keys are numbers in its sequence's list of kept tokens.
template <class T, class Operands>
class Square {
  using Word = typename Operands::Word;

 public:
  // Returns the floats of scratch memory that suffice for either form of operands.
  static Index size(const AttentionArgs& call) {
    const Index key = padded(call.head_size), value = padded(call.value_size);
    return SQUARE * (3 * key + 2 * value) + BAND_ROWS * (3 * key + 2 * value + 3 * padded(SQUARE));
  }

  Square(const AttentionBackwardArgs& gradients, const Tile& tile, bool kept, float* memory)
      : gradients_(gradients), call_(gradients.forward), tile_(tile), kept_(kept), free_(memory) {}

  void run() {
    load_keys();
    for (Index first = 0; count_ > 0 && first < tile_.rows; first += BAND_ROWS) {
      // The rows of the next band are found too, to be read ahead.
      std::copy_n(rows_ + BAND_ROWS, first > 0 ? BAND_ROWS : 0, rows_);
      for (Index r = first > 0 ? BAND_ROWS : 0; r < 2 * BAND_ROWS; r++)
        rows_[r] = first + r < tile_.rows ? find_row(first + r) : rows_[r - 1];
      add_band(tile_.first_row + first, std::min(BAND_ROWS, tile_.rows - first));
    }
    for (Index j = 0; j < count_; j++) {
      const Index later = std::min(j + 4, count_ - 1);
      prefetch(row_of(gradients_.key, gradients_.kept_key, later), call_.head_size * 4);
      prefetch(row_of(gradients_.value, gradients_.kept_value, later), call_.value_size * 4);
      add_row(row_of(gradients_.key, gradients_.kept_key, j), key_gradients_.at(j), call_.head_size);
      add_row(row_of(gradients_.value, gradients_.kept_value, j), value_gradients_.at(j), call_.value_size);
    }
  }

 private:
  struct Row {
    const char *query, *output_gradient;
    char* query_gradient;
    Index number;  // among those of the output
  };

  Row find_row(Index r) const {
    const Index batch = tile_.sequence.batch, token = tile_.token(r), head = tile_.head(r);
    return {(kept_ ? call_.kept_query : call_.query).at(batch, token, head),
            gradients_.output_gradient.at(batch, token, head),
            (kept_ ? gradients_.kept_query : gradients_.query).at(batch, token, head),
            output_row(call_, tile_, r)};
  }

  // One more cache line keeps the rows of a matrix from all falling into a few sets of the cache.
  static Index padded(Index width) { return round_up(width, 32) + 16; }

  static Index words(Index count) { return Operands::words(count); }

  Floats take(Index rows, Index width) {
    return {std::exchange(free_, free_ + rows * padded(width)), padded(width), 1};
  }

  char* row_of(const Strided& near, const Strided& kept, Index j) const {
    return kept_ ? kept.at(tile_.number, slots_[j], tile_.kv_head)
                 : near.at(tile_.sequence.batch, slots_[j], tile_.kv_head);
  }

  // As in the forward pass, masked keys and those behind every window are left out.
  void load_keys() {
    const Index row = tile_.sequence.batch * call_.paging.page_size;
    const Index earliest = kept_ ? 0 : tile_.position(0) - call_.behind;
    for (Index slot = std::max(tile_.key_begin, earliest); slot < tile_.key_end; slot++) {
      const Index position = kept_ ? call_.kept_positions_of(tile_.number)[slot] : slot;
      if (kept_ ? position >= tile_.sequence.end : call_.mask && !call_.mask[row + slot]) continue;
      slots_[count_] = slot;
      positions_[count_] = position;
      prefetch(row_of(call_.key, call_.kept_key, count_), call_.head_size * T::size);
      prefetch(row_of(call_.value, call_.kept_value, count_++), call_.value_size * T::size);
    }
    for (Index first = 0; first < count_; first += PANEL) {
      const Index keys = std::min(PANEL, count_ - first);
      const auto key_at = [&](Index j) { return row_of(call_.key, call_.kept_key, first + j); };
      const auto value_at = [&](Index j) { return row_of(call_.value, call_.kept_value, first + j); };
      Operands::template load_across<T>(keys_.from(words(first)), key_at, keys, call_.head_size);
      Operands::template load_panel<T>(key_panels_.at(words(first)), key_at, keys, call_.head_size);
      Operands::template load_panel<T>(value_panels_.at(words(first)), value_at, keys, call_.value_size);
    }
    std::fill_n(key_gradients_.data, count_ * key_gradients_.row, 0.0f);
    std::fill_n(value_gradients_.data, count_ * value_gradients_.row, 0.0f);
  }

  // Returns the first key and the count of those that some row of the band may see, from the start of a
  // panel.
  std::pair<Index, Index> keys_in_reach(Index first_row, Index rows) const {
    const auto keys_before = [&](Index position) -> Index {
      return std::lower_bound(positions_, positions_ + count_, position) - positions_;
    };
    const Index first = position_of(first_row, tile_.group);
    const Index last = position_of(first_row + rows - 1, tile_.group);
    if (kept_) return {0, call_.causal ? keys_before(last - call_.behind) : count_};
    const Index begin = keys_before(first - call_.behind), end = keys_before(last + call_.ahead + 1);
    const Index start = begin / PANEL * PANEL;
    return {start, begin < end ? end - start : 0};
  }

  void add_band(Index first_row, Index rows) {
    const auto [first, keys] = keys_in_reach(first_row, rows);
    if (keys == 0) return;
    const Index head_size = call_.head_size, value_size = call_.value_size;
    const auto query_at = [&](Index r) { return rows_[r].query; };
    const auto output_gradient_at = [&](Index r) { return rows_[r].output_gradient; };
    Operands::template load_along<T>(queries_, query_at, rows, head_size);
    Operands::template load_along<T>(output_gradients_, output_gradient_at, rows, value_size);
    multiply_by_panels(queries_, key_panels_.from(words(first)), weights_, rows, head_size, keys);
    multiply_by_panels(output_gradients_, value_panels_.from(words(first)), slopes_, rows, value_size, keys);
    differentiate_softmax(first_row, rows, {{}, {}, positions_ + first, keys, kept_});
    Operands::round_along(weights_, rows, keys);
    Operands::round_along(slopes_, rows, keys);

    add_over_rows(weights_, output_gradients_, value_gradients_.from(first), rows, keys, value_size);
    add_over_rows(slopes_, queries_, key_gradients_.from(first), rows, keys, head_size);
    multiply_across<Word>(slopes_, keys_.from(words(first)), query_gradients_, rows, words(keys), head_size,
                          false);
    for (Index r = 0; r < rows; r++) add_row(rows_[r].query_gradient, query_gradients_.at(r), head_size);
  }

  // c[rows, keys] = a[rows, width] @ b[keys, width].T, where b is held in panels.
  static void multiply_by_panels(Floats a, Floats panels, Floats c, Index rows, Index width, Index keys) {
    for (Index j = 0; j < keys; j += PANEL)
      multiply<Word>(a, panel_at(panels.at(words(j))), c.from(0, j), rows, words(width), false);
  }

  // c[keys, width] += a[rows, keys].T @ b[rows, width]
  void add_over_rows(Floats a, Floats b, Floats c, Index rows, Index keys, Index width) const {
    const Floats left = Operands::across(a, rows, keys, spare_scores_);
    const Floats right = Operands::across(b, rows, width, spare_channels_);
    multiply_across<Word>({left.data, 1, left.row}, right, c, keys, words(rows), width, true);
  }

  // Turns the products of queries and keys into weights, and the weights' gradients into the products'.
  void differentiate_softmax(Index first_row, Index rows, const KeyBlock& block) {
    const float scale = call_.scale, cap = call_.softcap;
    const Index keys = block.count;
    for (Index r = 0; r < rows; r++) {
      prefetch(rows_[r].query_gradient, call_.head_size * 4);
      scale_scores(call_, weights_.at(r), keys);
    }
    hide_scores(call_, tile_.group, first_row, rows, block, weights_);
    // The bias is kept apart from the scores, from which the soft cap's derivative is taken.
    const bool biased = call_.slopes.data;
    AlibiAlongKeys<SQUARE> bias{};
    if (biased) bias.set_keys(block);
    for (Index r = 0; r < rows; r++) {
      if (biased) bias.set_row(call_, tile_, first_row - tile_.first_row + r);
      prefetch(rows_[BAND_ROWS + r].query, call_.head_size * T::size);
      prefetch(rows_[BAND_ROWS + r].output_gradient, call_.value_size * T::size);
      const float log_sum = call_.log_sums[rows_[r].number], expected = gradients_.expected[rows_[r].number];
      float *const weights = weights_.at(r), *const slopes = slopes_.at(r);
      for (Index j = 0; j < keys; j += LANES) {
        const Vec score = vec(weights + j), excess = (biased ? score - bias.at(j) : score) - log_sum;
        // A huge score may round differently than it did in the forward pass, but no weight exceeds 1.
        const Vec weight = vec(weights + j) = Operands::weight(excess > 0.0f ? Vec{} : excess);
        Vec slope = weight * (vec(slopes + j) - expected) * scale;
        if (cap > 0) {
          const Vec level = larger(splat(-1.0f), score / cap);  // the tanh; finite for a hidden score too
          slope *= 1.0f - level * level;
        }
        vec(slopes + j) = slope;
      }
    }
  }

  const AttentionBackwardArgs& gradients_;
  const AttentionArgs& call_;
  const Tile& tile_;
  const bool kept_;
  float* free_;
  Row rows_[2 * BAND_ROWS];
  Index slots_[SQUARE], positions_[SQUARE], count_ = 0;
  const Floats keys_ = take(words(SQUARE), call_.head_size),
               key_panels_ = take(words(SQUARE), call_.head_size);
  const Floats value_panels_ = take(words(SQUARE), call_.value_size);
  const Floats key_gradients_ = take(SQUARE, call_.head_size),
               value_gradients_ = take(SQUARE, call_.value_size);
  const Floats queries_ = take(BAND_ROWS, call_.head_size),
               query_gradients_ = take(BAND_ROWS, call_.head_size);
  const Floats output_gradients_ = take(BAND_ROWS, call_.value_size);
  const Floats weights_ = take(BAND_ROWS, SQUARE), slopes_ = take(BAND_ROWS, SQUARE);
  const Floats spare_scores_ = take(words(BAND_ROWS), SQUARE),
               spare_channels_ = take(words(BAND_ROWS), std::max(call_.head_size, call_.value_size));
};

// Adds a square for each KV head, of a sequence's queries from `begin` to `end` against these keys.
inline void add_squares(std::vector<Tile>& squares, const AttentionArgs& call, Index number, Index begin,
                        Index end, Index key_begin, Index key_end) {
  const Sequence sequence = call.paging.sequence(number);
  const Index group = call.heads / call.kv_heads;
  const Index first = std::max(begin, sequence.first_new), tokens = std::min(end, sequence.end) - first;
  for (Index kv_head = 0; tokens > 0 && kv_head < call.kv_heads; kv_head++)
    squares.push_back(
        {sequence, number, kv_head, group, first * group, tokens * group, key_begin, key_end, true});
}

// Lists the squares whose first query lies `distance` after their first key.
inline std::vector<Tile> diagonal(const AttentionArgs& call, Index distance) {
  std::vector<Tile> squares;
  for (Index number = 0; number < call.paging.sequences; number++) {
    const Sequence sequence = call.paging.sequence(number);
    const Index last = sequence.end - std::max<Index>(distance, 0);
    const Index skipped = std::max<Index>(sequence.first_new - distance - sequence.begin, 0) / SQUARE;
    for (Index key = sequence.begin + skipped * SQUARE; key < last; key += SQUARE) {
      add_squares(squares, call, number, key + distance, key + distance + SQUARE, key,
                  std::min(sequence.end, key + SQUARE));
    }
  }
  return squares;
}

// Lists the squares of all queries against one square's width of the kept tokens.
inline std::vector<Tile> kept_column(const AttentionArgs& call, Index first) {
  std::vector<Tile> squares;
  for (Index number = 0; number < call.paging.sequences; number++)
    add_squares(squares, call, number, -call.paging.tokens, call.paging.page_size, first,
                std::min(call.kept, first + SQUARE));
  return squares;
}

template <class T>
void add_gradients(const AttentionBackwardArgs& gradients, const std::vector<Tile>& squares, bool kept) {
  const AttentionArgs& call = gradients.forward;
  const Index count = squares.size(), own_size = Square<T, FloatOperands>::size(call);
  Index work = 0;
  for (const Tile& square : squares)
    work += square.rows * (square.key_end - square.key_begin) * call.head_size;
  const int threads = team_size(call.threads, work);
  float* memory = scratch(threads * own_size);
  Queue queue;
  in_parallel(threads, [&](Worker worker) {
    for (Index task; (task = queue.take()) < count;) {
      const Tile& square = squares[task];
      with_operands<T>(call, square.sequence, square.key_end - square.key_begin, [&](auto operands) {
        Square<T, decltype(operands)>(gradients, square, kept, memory + worker.id * own_size).run();
      });
    }
  });
}

// A softmax's gradient takes from each weight's gradient their weighted mean, which is this product.
template <class T>
void find_expected(const AttentionBackwardArgs& gradients) {
  const AttentionArgs& call = gradients.forward;
  const Index tokens = call.paging.tokens, size = call.value_size;
  const Index count = call.paging.batch * tokens;
  in_parallel(team_size(call.threads, count * call.heads * size), [&](Worker worker) {
    for (Index token = worker.begin(count); token < worker.end(count); token++) {
      for (Index head = 0, row = token * call.heads; head < call.heads; head++, row++) {
        const char* gradient = gradients.output_gradient.at(token / tokens, token % tokens, head);
        Vec sum{};
        for (Index i = 0; i < size; i += LANES)
          sum += load<T>(gradient, i, size) * load<Float32>(call.output + row * size * 4, i, size);
        const bool through_sum = gradients.log_sum_gradient && call.log_sums[row] != INFINITY;
        gradients.expected[row] = sum_of(sum) - (through_sum ? gradients.log_sum_gradient[row] : 0);
      }
    }
  });
}

template <class T>
void attend_backward_as(const AttentionBackwardArgs& gradients) {
  const AttentionArgs& call = gradients.forward;
  find_expected<T>(gradients);
  Index farthest = 0;
  for (Index number = 0; number < call.paging.sequences; number++) {
    const Sequence sequence = call.paging.sequence(number);
    farthest = std::max(farthest, sequence.end - std::min(sequence.begin, sequence.first_new) - 1);
  }
  const auto squares_within = [&](Index reach) { return ceil_div(std::min(reach, farthest), SQUARE); };
  for (Index i = -squares_within(call.ahead); i <= squares_within(call.behind); i++)
    add_gradients<T>(gradients, diagonal(call, i * SQUARE), false);
  for (Index first = 0; first < call.kept; first += SQUARE)
    add_gradients<T>(gradients, kept_column(call, first), true);
}

void attend_backward(const AttentionBackwardArgs& gradients) {
  with_type(gradients.forward.dtype, [&](auto type) { attend_backward_as<decltype(type)>(gradients); });
}

}  // namespace
