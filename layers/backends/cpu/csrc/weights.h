// Products with the rows of a weight, whether it holds floats or codes. The arithmetic is float32.

constexpr Index FEW_ROWS = 16;  // up to here, transposing the weights costs more than it saves
constexpr Index STRIP = 24;     // outputs in one unit of work when the rows are few
// A narrow panel runs best from the first cache. A wide one fits there only if it is too shallow to pay
// for loading and storing its sums, so it runs from the second.
constexpr Index DEPTH_CHUNK = PANEL > 16 ? 768 : 8192 / PANEL;

// Inputs are padded with zeros to whole runs. An odd number of cache lines a row keeps the rows of a tile
// out of each other's cache sets.
constexpr Index padded_row(Index depth) { return round_up(depth, RUN) + 16; }

// One worker's memory for multiplying by weights of `depth` columns.
struct Workspace {
  Index depth;
  float* memory;
  const Index groups = round_up(ceil_div(depth, RUN), 16) + 16;  // the most, and a vector of zeros
  std::pair<Index, bool> prepared_for{};  // a single input: for which size of group, and whether as limbs

  float* panel() const { return memory; }
  float* scales(int column) const { return memory + DEPTH_CHUNK * PANEL + column * groups; }
  // A single input has four columns of scales, and no offsets.
  float* offsets(int column) const { return scales(2 + column); }
  float* sums() const { return scales(4); }  // of the input over each group
  float* units() const { return scales(5); }
  float* values() const { return scales(6); }  // expanded rows, or the input's limbs

  static Index size(Index depth) {
    return DEPTH_CHUNK * PANEL + 6 * Workspace{depth}.groups + std::max(PANEL * DEPTH_CHUNK, 4 * padded_row(depth));
  }
};

// The rows of a quantized weight from `first`. It has the products of `Plain`, below.
template <class Codes>
class Coded {
 public:
  Coded(const Weight& weight, Index first, Workspace& space) : weight(weight), first(first), space(space) {}

  void multiply_few(Floats a, Floats c, Index rows, Index count) const {
    if (rows == 1) return multiply_one(a.data, c.data, count);
    const Index passes = ceil_div(rows, TILE_ROWS), each = ceil_div(rows, passes);
    for (Index j = 0; j < count; j += 2) {
      const Index pair[] = {j, std::min(j + 1, count - 1)};
      for (int i = 0; i < 2; i++) load_scales(pair[i], 0, groups, i);
      for (Index r = 0; r < rows; r += each) {
        with_count<TILE_ROWS>(std::min(each, rows - r), [&](auto height) { tile<height.value>(a.from(r), pair, c.from(r)); });
      }
    }
  }

  void pack(Index count, Index begin, Index end) const {
    const Stored values = expanded(0, count, begin, end, DEPTH_CHUNK);
    pack_transposed<Float32>(space.panel(), [&](Index i) { return values.at(i); }, count, 0, end - begin);
  }

  void add_rows(Floats a, Floats c, Index rows, Index count) const {
    for (Index k = 0; k < count; k += 4) {
      const Index depth = std::min<Index>(4, count - k);
      prefetch(at(k + STRIP), 4 * stride);
      const Stored values = expanded(k, depth, 0, space.depth, padded_row(space.depth));
      add_products<Float32>(a.from(0, k), values, c, rows, depth, space.depth, 0);
    }
  }

 private:
  const char* at(Index row) const { return weight.data + (first + row) * stride; }

  // Calls body(i, scales, offsets) for each vector of a row's groups [begin, end), with zeros past the end.
  // A value is its decoded code times the scale, less the offset.
  template <class Body>
  INLINE void each_scale(Index row, Index begin, Index end, Body body) const {
    const Index block = weight.block_rows == 1 ? first + row : (first + row) / weight.block_rows;
    const Index start = block * groups + begin, count = end - begin, ahead = 16 * groups;
    const char* zeros = weight.zeros ? weight.zeros + start : nullptr;
    const auto read_as = [&](auto type) __attribute__((always_inline)) {
      const char* stored = weight.scales + start * type.size;
      prefetch(stored + ahead * type.size, count * type.size);
      if (zeros) prefetch(zeros + ahead, count);
      const auto step = [&](Index i, Index end) __attribute__((always_inline)) {
        const Vec scale = load<decltype(type)>(stored, i, end);
        body(i, scale * Codes::UNIT, zeros ? load<Signed8>(zeros, i, end) * scale : Vec{});
      };
      Index i = 0;
      for (; i + LANES <= count; i += LANES) step(i, i + LANES);
      if (i < count) step(i, count);
    };
    weight.dtype == Dtype::e8m0 ? read_as(E8M0{}) : with_type(weight.dtype, read_as);
  }

  void load_scales(Index row, Index begin, Index end, int column) const {
    float *scales = space.scales(column), *offsets = space.offsets(column);
    each_scale(row, begin, end, [=](Index i, Vec scale, Vec offset) { vec(scales + i) = scale, vec(offsets + i) = offset; });
  }

  // Columns [begin, end) of some rows as floats, up to a whole run.
  Stored expanded(Index first_row, Index count, Index begin, Index end, Index row_size) const {
    const Index first_group = begin / weight.group, last_group = ceil_div(end, weight.group);
    for (Index i = 0; i < count; i++) {
      load_scales(first_row + i, first_group, last_group, 0);
      const char* run = at(first_row + i) + begin / RUN * Codes::BYTES;
      float* to = space.values() + i * row_size;
      for (Index k = begin, g = 0; k < end; g++) {
        const Vec scale = splat(space.scales(0)[g]), offset = splat(space.offsets(0)[g]);
        for (const Index last = std::min(end, (first_group + g + 1) * weight.group); k < last; k += RUN) {
          UNROLL for (int v = 0; v < RUN_VECTORS; v++) vec(to + v * LANES) = Codes::decode(run, v) * scale - offset;
          run += Codes::BYTES, to += RUN;
        }
      }
    }
    return {reinterpret_cast<const char*>(space.values()), row_size * 4};
  }

  // A few inputs by a pair of rows, whose values exist in registers only.
  template <int rows>
  void tile(Floats a, const Index (&pair)[2], Floats c) const {
    Vec sums[rows][2] = {};
    const char* codes[] = {at(pair[0]), at(pair[1])};
    const char* upcoming = codes[1] + stride + LOOKAHEAD_BYTES;
    const float* scales = space.scales(0);
    const Index column = space.scales(1) - scales, to_offsets = space.offsets(0) - scales;
    for (Index r = 0, left = runs_each; r < runs; r++) {
      prefetch(upcoming + 2 * r * Codes::BYTES, 2 * Codes::BYTES);
      UNROLL for (int v = 0; v < RUN_VECTORS; v++) {
        Vec values[2];
        UNROLL for (int j = 0; j < 2; j++) {
          const Vec decoded = Codes::decode(codes[j] + r * Codes::BYTES, v);
          values[j] = in_register(decoded * scales[j * column] - scales[j * column + to_offsets]);
        }
        UNROLL for (int i = 0; i < rows; i++) {
          const Vec x = in_register(vec(a.at(i) + r * RUN + v * LANES));
          UNROLL for (int j = 0; j < 2; j++) sums[i][j] = in_register(sums[i][j] + x * values[j]);
        }
      }
      if (--left == 0) left = runs_each, scales++;
    }
    UNROLL for (int i = 0; i < rows; i++) {
      const Quad pair_sums = sums_of(sums[i][0], sums[i][1], sums[i][0], sums[i][1]);
      *c.at(i, pair[0]) = pair_sums[0], *c.at(i, pair[1]) = pair_sums[1];
    }
  }

  // With one input, scales and zeros are applied to sums, and not to each code. Four rows share its loads.
  void multiply_one(const float* x, float* products, Index count) const {
    const bool by_limbs = Codes::BYTES < RUN && takes_limbs(weight.group);
    const float bias = by_limbs ? Codes::BIAS : 0, *sums = space.sums(), *units = space.units();
    prepare(x, by_limbs);
    for (Index j = 0; j < count; j += 4) {
      const char* codes[4];
      Vec offsets[4];
      for (int i = 0; i < 4; i++) {
        const Index row = std::min(j + i, count - 1);
        float* scales = space.scales(i);
        Vec total{};
        each_scale(row, 0, groups, [&](Index g, Vec scale, Vec offset) __attribute__((always_inline)) {
          total += (Codes::BIAS ? offset + bias * scale : offset) * vec(sums + g);
          vec(scales + g) = scale * vec(units + g);
        });
        vec(scales + round_up(groups, LANES)) = Vec{};
        codes[i] = at(row), offsets[i] = total;
      }
      const Quad dots = by_limbs ? limb_dots(codes) : float_dots(x, codes);
      write(products + j, dots - sums_of(offsets[0], offsets[1], offsets[2], offsets[3]));
    }
  }

  void prepare(const float* x, bool by_limbs) const {
    if (space.prepared_for == std::pair(weight.group, by_limbs)) return;
    space.prepared_for = {weight.group, by_limbs};
    for (float* each : {space.sums(), space.units()}) std::fill_n(each, round_up(groups, LANES), 0.0f);
    std::fill_n(space.values() + runs / SPAN_RUNS * SPAN_FLOATS, SPAN_FLOATS, 0.0f);
    for (Index g = 0; g < groups; g++) {
      const Index begin = g * weight.group, end = std::min(runs * RUN, begin + weight.group);
      Vec sum{};
      for (Index k = begin; k < end; k += LANES) sum += vec(x + k);
      space.sums()[g] = sum_of(sum);
      space.units()[g] = by_limbs ? cut_into_limbs(x, begin, end, space.values()) : 1;
    }
  }

  Quad float_dots(const float* x, const char* const (&codes)[4]) const {
    Vec totals[4] = {};
    const char* upcoming = codes[3] + stride + LOOKAHEAD_BYTES;
    const float* scales = space.scales(0);
    const Index column = space.scales(1) - scales;
    for (Index r = 0, left = runs_each; r < runs; r++, x += RUN) {
      prefetch(upcoming + 4 * r * Codes::BYTES, 4 * Codes::BYTES);
      UNROLL for (int j = 0; j < 4; j++) {
        const char* run = codes[j] + r * Codes::BYTES;
        Vec sum = Codes::decode(run, 0) * vec(x);
        UNROLL for (int v = 1; v < RUN_VECTORS; v++) sum += Codes::decode(run, v) * vec(x + v * LANES);
        totals[j] += sum * scales[j * column];
      }
      if (--left == 0) left = runs_each, scales++;
    }
    return sums_of(totals[0], totals[1], totals[2], totals[3]);
  }

  Quad limb_dots(const char* const (&codes)[4]) const {
    Vec totals[4] = {};
#if LANES > 4
    const char* upcoming = codes[3] + stride + LOOKAHEAD_BYTES;
    const float *scales = space.scales(0), *limbs = space.values();
    const Index column = space.scales(1) - scales, spans = runs / SPAN_RUNS;
    const Bits group_of_lane = lane_numbers() * static_cast<uint32_t>(groups_each) / LANES;
    const auto add = [&](Index at, auto fetch) __attribute__((always_inline)) {
      UNROLL for (int j = 0; j < 4; j++) {
        const Vec scale = permute(read<Vec>(scales + j * column), group_of_lane);
        totals[j] = in_register(totals[j] + limb_products<Codes>(fetch(codes[j] + at), limbs) * scale);
      }
    };
    for (Index s = 0, left = spans_each; s < spans; s++, limbs += SPAN_FLOATS) {
      prefetch(upcoming + 4 * s * sizeof(Vec), 4 * sizeof(Vec));
      add(s * sizeof(Vec), read<Bits>);
      if (--left == 0) left = spans_each, scales += groups_each;
    }
    if (const int words = runs % SPAN_RUNS * 4)
      add(spans * sizeof(Vec), [&](const char* from) { return first_words(from, words); });
#endif
    return sums_of(totals[0], totals[1], totals[2], totals[3]);
  }

  const Weight& weight;
  const Index first;
  Workspace& space;
  const Index runs = ceil_div(space.depth, RUN), stride = runs * Codes::BYTES;
  const Index groups = ceil_div(space.depth, weight.group), runs_each = weight.group / RUN;
  const Index spans_each = ceil_div(weight.group, SPAN), groups_each = ceil_div(SPAN, weight.group);
};

template <class T>
struct Plain {
  const Weight& weight;
  Index first;
  Workspace& space;
  const Stored stored{weight.data + first * space.depth * T::size, space.depth * T::size};

  // c[rows, count] = a[rows, depth] @ weight[:count].T
  void multiply_few(Floats a, Floats c, Index rows, Index count) const {
    if (rows > 1) return dot_products<T>(a, stored, c, rows, count, space.depth);
    for (Index j = 0; j < count; j++) *c.at(0, j) = dot<T>(a.data, stored.at(j), space.depth);
  }

  // Makes the panel of weight[:count, begin:end].T
  void pack(Index count, Index begin, Index end) const {
    pack_transposed<T>(space.panel(), [&](Index i) { return stored.at(i); }, count, begin, end);
  }

  // c[rows, depth] += a[rows, count] @ weight[:count]
  void add_rows(Floats a, Floats c, Index rows, Index count) const {
    for (Index k = 0; k < count; k += STRIP)  // a few rows at a time, to read them nearly in order
      add_products<T>(a.from(0, k), stored.from(k), c, rows, std::min(STRIP, count - k), space.depth, STRIP);
  }
};

template <class Body>
INLINE void with_rows(const Weight& weight, Index first, Workspace& space, Body body) {
  if (weight.code == Code::none)
    return with_type(weight.dtype, [&](auto type) { body(Plain<decltype(type)>{weight, first, space}); });
  with_code(weight.code, [&](auto codes) { body(Coded<decltype(codes)>(weight, first, space)); });
}

// Converts a row of inputs into scratch memory, and pads it.
inline void load_input(Dtype dtype, float* to, const char* from, Index depth) {
  widen(dtype, to, from, depth);
  for (Index k = round_up(depth, LANES); k < round_up(depth, RUN); k += LANES) vec(to + k) = Vec{};
}
