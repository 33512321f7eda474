// Linear layers over weights of any dtype. Several can share an input, and two can make a gate.

struct Projection {
  struct Part {
    const char *weight, *bias;
    char* output;
    Index width;
  };
  Rows input;
  Dtype weight_dtype;
  std::vector<Part> parts;
  bool gated;  // silu(part 0) * part 1, written to the output of part 0
  int threads;
};

inline std::vector<Projection::Part> read_parts(Arguments& in) {
  const auto weights = in.addresses("weights"), biases = in.addresses("biases");
  const auto outputs = in.addresses("outputs");
  const auto widths = in.integers("widths");
  std::vector<Projection::Part> parts;
  for (size_t i = 0; i < weights.size(); i++)
    parts.push_back({weights[i], biases.at(i), outputs.at(i), widths.at(i)});
  return parts;
}

struct Linear : Call {
  Projection projection{read_rows(in), in.dtype("weight_dtype"), read_parts(in), in.flag("gated"),
                        in.threads()};
};

constexpr Index FEW_ROWS = 16;    // up to here, transposing the weights costs more than it saves
constexpr Index ROW_CHUNK = 516;  // rows converted at a time; a multiple of TILE_ROWS
constexpr Index STRIP = 16;       // outputs in one unit of work when the rows are few
// A narrow panel runs best from the first cache. A wide one fits there only if it is too shallow to pay
// for loading and storing its sums, so it runs from the second.
constexpr Index DEPTH_CHUNK = PANEL > 16 ? 768 : 8192 / PANEL;

// One worker's view of a chunk of rows, which it multiplies by one strip of outputs at a time.
template <class T>
struct Projector {
  const Projection& call;
  Floats input;
  Index first_row, rows;
  float *panel, *products[2];

  static Index strip_width(Index rows) { return rows <= FEW_ROWS ? STRIP : PANEL; }
  static constexpr Index ROW_STRIDE = std::max(STRIP, PANEL);

  void multiply_strip(const Projection::Part& part, Index first, Index count, float* product) const {
    const Index depth = call.input.width;
    const Stored weight{part.weight + first * depth * T::size, depth * T::size};
    const Floats output{product, ROW_STRIDE, 1};
    if (rows == 1) {
      for (Index i = 0; i < count; i++) product[i] = dot<T>(input.data, weight.at(i), depth);
    } else if (rows <= FEW_ROWS) {
      dot_products<T>(input, weight, output, rows, count, depth);
    } else {
      for (Index k = 0; k < depth; k += DEPTH_CHUNK) {
        const Index end = std::min(depth, k + DEPTH_CHUNK);
        pack_transposed<T>(panel, [&](Index i) { return weight.at(i); }, count, k, end);
        multiply<Float32>(input.from(0, k), panel_at(panel), output, rows, end - k, k > 0);
      }
    }
    if (!part.bias) return;
    for (Index i = 0; i < count; i += LANES) {
      const Vec bias = load<T>(part.bias, first + i, part.width);
      for (Index r = 0; r < rows; r++) vec(output.at(r, i)) += bias;
    }
  }

  void run(Index strip) const {
    const Index width = strip_width(rows);
    const Projection::Part* part = call.parts.data();
    for (; strip >= ceil_div(part->width, width); part++) strip -= ceil_div(part->width, width);
    const Index first = strip * width, count = std::min(width, part->width - first);
    multiply_strip(part[0], first, count, products[0]);
    if (call.gated) multiply_strip(part[1], first, count, products[1]);
    with_type(call.input.dtype, [&](auto type) {
      using Output = decltype(type);
      for (Index r = 0; r < rows; r++) {
        const Index offset = ((first_row + r) * part->width + first) * Output::size;
        for (Index i = 0; i < count; i += LANES) {
          Vec y = vec(products[0] + r * ROW_STRIDE + i);
          if (call.gated) y = silu(y) * vec(products[1] + r * ROW_STRIDE + i);
          store<Output>(part->output + offset, i, count, y);
        }
      }
    });
  }
};

template <class T>
void project_rows(const Projection& call, Index first_row, Index rows) {
  const Index width = Projector<T>::strip_width(rows);
  Index strips = 0;
  for (const Projection::Part& part : call.parts) strips += ceil_div(part.width, width);
  if (call.gated) strips /= 2;

  // An odd number of cache lines a row, so that the rows of a tile do not share a cache set.
  const Index stride = (ceil_div(call.input.width, 16) | 1) * 16;
  const Index product_size = rows * Projector<T>::ROW_STRIDE;
  const Index own_size = DEPTH_CHUNK * PANEL + 2 * product_size;
  const int threads = team_size(call.threads, strips * width * call.input.width * rows);
  // A single row is cheaper to prepare once per worker than to wait for.
  const bool shared = rows > 1;
  float* memory = scratch(threads * own_size + (shared ? rows : threads) * stride);
  Queue queue;

  in_parallel(threads, [&](Worker worker) {
    const Floats input{memory + threads * own_size + (shared ? 0 : worker.id * stride), stride, 1};
    const Worker loader = shared ? worker : Worker{0, 1};
    for (Index r = loader.begin(rows); r < loader.end(rows); r++) call.input.load(first_row + r, input.at(r));
    loader.wait_for_team();

    float* own = memory + worker.id * own_size;
    const Projector<T> projector{
        call, input, first_row, rows, own + 2 * product_size, {own, own + product_size}};
    if (rows <= FEW_ROWS) {  // bound by memory, which streams best in one long run per worker
      for (Index strip = worker.begin(strips); strip < worker.end(strips); strip++) projector.run(strip);
    } else {
      for (Index strip; (strip = queue.take()) < strips;) projector.run(strip);
    }
  });
}

void project(const Projection& call) {
  with_type(call.weight_dtype, [&](auto type) {
    for (Index row = 0; row < call.input.count; row += ROW_CHUNK) {
      project_rows<decltype(type)>(call, row, std::min(ROW_CHUNK, call.input.count - row));
    }
  });
}

void project_linear(const Linear& call) { project(call.projection); }
