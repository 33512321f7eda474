// Products with the rows of a weight, whether it holds floats or codes. The arithmetic is float32.

constexpr Index FEW_ROWS = 16;  // up to here, transposing the weights costs more than it saves
constexpr Index STRIP = 16;     // outputs in one unit of work when the rows are few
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
  // What `arranged` and `sums` were made for.
  const float* input = nullptr;
  Code code = Code::none;
  Index group = 0;

  static constexpr Index most_groups(Index depth) { return round_up(ceil_div(depth, RUN), 16); }
  static constexpr Index size(Index depth) {
    return DEPTH_CHUNK * PANEL + 6 * most_groups(depth) + std::max(PANEL * DEPTH_CHUNK, 4 * padded_row(depth));
  }
  float* panel() const { return memory; }
  float* scales(int i) const { return memory + DEPTH_CHUNK * PANEL + i * most_groups(depth); }  // four
  float* offsets() const { return scales(4); }
  float* sums() const { return scales(5); }  // of the input over each group
  float* values() const { return scales(6); }
};

// The rows of a weight from `first`.
template <class Codes>
struct Coded {
  const Weight& weight;
  Index first;
  Workspace& space;
  const Index runs = ceil_div(space.depth, RUN), stride = runs * Codes::BYTES;
  const Index groups = ceil_div(space.depth, weight.group), runs_each = weight.group / RUN;

  const char* at(Index row) const { return weight.data + (first + row) * stride; }

  // Of groups [begin, end): a value is its decoded code times the scale, less the offset.
  void load_scales(Index row, Index begin, Index end, float* scales, float* offsets) const {
    const Index start = (weight.block_rows == 1 ? first + row : (first + row) / weight.block_rows) * groups + begin;
    const char* stored = weight.scales + start * size_of(weight.dtype);
    if (weight.dtype == Dtype::e8m0) {
      widen<E8M0>(scales, stored, end - begin);
    } else {
      widen(weight.dtype, scales, stored, end - begin);
    }
    for (Index i = 0; i < end - begin; i += LANES) {
      vec(offsets + i) = weight.zeros ? load<Signed8>(weight.zeros + start, i, end - begin) * vec(scales + i) : Vec{};
      vec(scales + i) *= Codes::UNIT;
    }
  }

  // Columns [begin, end) of a row as floats, up to a whole run.
  void expand(Index row, Index begin, Index end, float* to) const {
    float *scales = space.scales(0), *offsets = space.offsets();
    const Index first_group = begin / weight.group;
    load_scales(row, first_group, ceil_div(end, weight.group), scales, offsets);
    const char* codes = at(row) + begin / RUN * Codes::BYTES;
    for (Index k = begin, g = 0; k < end; g++) {
      const Vec scale = splat(scales[g]), offset = splat(offsets[g]);
      for (const Index last = std::min(end, (first_group + g + 1) * weight.group); k < last; k += RUN) {
        Run run;
        Codes::decode(codes, run);
        UNROLL for (int v = 0; v < RUN_VECTORS; v++) vec(to + k - begin + v * LANES) = run[v] * scale - offset;
        codes += Codes::BYTES;
      }
    }
  }

  Stored expanded(Index row, Index count, Index begin, Index end, Index stride) const {
    for (Index i = 0; i < count; i++) expand(row + i, begin, end, space.values() + i * stride);
    return {reinterpret_cast<const char*>(space.values()), stride * 4};
  }

  void prepare(const float* x) const {
    if (space.input == x && space.code == weight.code && space.group == weight.group) return;
    std::fill_n(space.sums(), round_up(groups, LANES), 0.0f);
    for (Index g = 0, r = 0; g < groups; g++) {
      Vec sum{};
      for (const Index last = std::min(runs, r + runs_each); r < last; r++) {
        Codes::arrange(x + r * RUN, space.values() + r * RUN);
        UNROLL for (int v = 0; v < RUN_VECTORS; v++) sum += vec(x + r * RUN + v * LANES);
      }
      space.sums()[g] = sum_of(sum);
    }
    space.input = x, space.code = weight.code, space.group = weight.group;
  }

  // With one input, scales and zeros are applied to the sum over a run, and not to each code.
  template <int columns>
  void dot(Index row, float* products) const {
    Vec totals[columns] = {};
    for (int j = 0; j < columns; j++) {
      load_scales(row + j, 0, groups, space.scales(j), space.offsets());
      for (Index g = 0; weight.zeros && g < groups; g += LANES)
        totals[j] -= vec(space.offsets() + g) * vec(space.sums() + g);
    }
    const float *x = space.values(), *scales = space.scales(0);
    const Index scale_stride = space.scales(1) - scales, row_stride = stride, each = runs_each;
    const char *codes = at(row), *end = codes + stride, *upcoming = codes + LOOKAHEAD_BYTES + columns * stride;
    for (Index left = each; codes < end; codes += Codes::BYTES, x += RUN) {
      prefetch(upcoming, columns * Codes::BYTES);
      upcoming += columns * Codes::BYTES;
      UNROLL for (int j = 0; j < columns; j++) {
        Run run;
        Codes::scatter(codes + j * row_stride, run);
        Vec sum = run[0] * vec(x);
        UNROLL for (int v = 1; v < RUN_VECTORS; v++) sum += run[v] * vec(x + v * LANES);
        totals[j] += sum * scales[j * scale_stride];
      }
      if (--left == 0) left = each, scales++;
    }
    UNROLL for (int j = 0; j < columns; j++) products[j] = sum_of(totals[j]);
  }

  void multiply_few(Floats a, Floats c, Index rows, Index count) const {
    if (rows == 1) {
      prepare(a.data);
      Index j = 0;
      for (; j + 4 <= count; j += 4) dot<4>(j, c.at(0, j));
      for (; j < count; j++) dot<1>(j, c.at(0, j));
      return;
    }
    for (Index j = 0; j < count; j += 4) {
      const Index columns = std::min<Index>(4, count - j);
      prefetch(at(j + 8), 4 * stride);
      const Stored values = expanded(j, columns, 0, space.depth, padded_row(space.depth));
      dot_products<Float32>(a, values, c.from(0, j), rows, columns, space.depth);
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
  with_code(weight.code, [&](auto codes) { body(Coded<decltype(codes)>{weight, first, space}); });
}

// Converts a row of inputs into scratch memory, and pads it.
inline void load_input(Dtype dtype, float* to, const char* from, Index depth) {
  widen(dtype, to, from, depth);
  for (Index k = round_up(depth, LANES); k < round_up(depth, RUN); k += LANES) vec(to + k) = Vec{};
}
