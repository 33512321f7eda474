// Linear layers over weights of any dtype or code. Several can share an input, and two can make a gate.
#pragma once

#include "bindings/launch.h"
#include "core/threads.h"
#include "gemm/policy.h"

namespace {

struct Projection {
  struct Part {
    Weight weight;
    Rows bias;
    char* output;
  };
  Rows input;
  std::vector<Part> parts;
  bool gated;         // silu(part 0) * part 1, written to the output of part 0
  bool round_floats;  // Float weights may multiply as int16.
  int threads;

  Form form_for(const Part& part, Index rows) const { return ::form_for(part.weight, rows, round_floats); }
};

struct LinearArgs : Call {
  Rows input = in.rows("input", FLOATS);
  bool gated = in.flag("gated");
  Projection projection{input, read_parts(), gated, in.flag("round_floats"), in.threads()};

  std::vector<Projection::Part> read_parts() const {
    std::vector<Projection::Part> parts(in.list("weights"));
    const Index count = parts.size();
    for (auto& part : parts) part.weight = in.weight("weights", input.width);
    in.require(!gated || (count == 2 && parts[0].weight.rows == parts[1].weight.rows),
               "a gate needs two weights of one shape");
    in.require(in.list("biases") == count, "each weight needs a bias or None");
    for (auto& part : parts) part.bias = in.optional().rows("biases", FLOATS, part.weight.rows);
    const Index outputs = in.list("outputs");
    in.require(outputs == (gated ? 1 : count), "each weight or gate needs an output");
    for (Index i = 0; i < outputs; i++)
      parts[i].output = in.rows("outputs", input.dtype, input.count * parts[i].weight.rows).data;
    return parts;
  }
};

constexpr Index ROW_CHUNK = 516;  // rows converted at a time; a multiple of TILE_ROWS
// With few rows, a unit of work is a strip of outputs. Each width holds whole vectors and whole tiles.
constexpr Index WIDEST_STRIP = 192, NARROWEST_STRIP = 48;

// Multiplies one worker's chunk of rows by one strip of outputs at a time.
struct Projector {
  const Projection& call;
  Inputs inputs;
  Index first_row, width;  // the last is a strip's
  Workspace space;
  float* products[2];
  const Index rows = inputs.rows;

  void multiply_part(const Projection::Part& part, Index first, Index count, float* product) {
    const Floats output{product, width, 1};
    multiply_strip(part.weight, first, count, inputs, call.form_for(part, rows), space, output);
    if (!part.bias.data) return;
    alignas(64) float bias[WIDEST_STRIP];
    widen(part.bias.dtype, bias, part.bias.data + first * size_of(part.bias.dtype), count);
    for (Index r = 0; r < rows; r++) {
      for (Index i = 0; i < count; i += LANES) vec(output.at(r, i)) += vec(bias + i);
    }
  }

  void run(Index strip) {
    const Projection::Part* part = call.parts.data();
    for (; strip >= ceil_div(part->weight.rows, width); part++) strip -= ceil_div(part->weight.rows, width);
    const Index first = strip * width, count = std::min(width, part->weight.rows - first);
    multiply_part(part[0], first, count, products[0]);
    if (call.gated) multiply_part(part[1], first, count, products[1]);
    with_type(call.input.dtype, [&](auto type) {
      using Output = decltype(type);
      for (Index r = 0; r < rows; r++) {
        const Index offset = ((first_row + r) * part->weight.rows + first) * Output::size;
        for (Index i = 0; i < count; i += LANES) {
          Vec y = vec(products[0] + r * width + i);
          if (call.gated) y = silu(y) * vec(products[1] + r * width + i);
          store<Output>(part->output + offset, i, count, y);
        }
      }
    });
  }
};

inline Index count_strips(const Projection& call, Index width) {
  Index strips = 0;
  for (const Projection::Part& part : call.parts) strips += ceil_div(part.weight.rows, width);
  return call.gated ? strips / 2 : strips;
}

// Wide strips stream faster, and many keep the workers level.
inline Index strip_width(const Projection& call, Index rows) {
  if (rows > FEW_ROWS) return PANEL;
  Index width = WIDEST_STRIP;
  const Index fewest = (call.input.width < 1024 ? 3 : 8) * call.threads;
  while (width > NARROWEST_STRIP && count_strips(call, width) < fewest) width /= 2;
  return width;
}

void project_rows(const Projection& call, Index first_row, Index rows) {
  const Index width = strip_width(call, rows), strips = count_strips(call, width);
  const Index depth = call.input.width, product_size = round_up(rows * width, 16);
  unsigned forms = 0;
  for (const Projection::Part& part : call.parts) forms |= call.form_for(part, rows);
  const Index own_size = Workspace{depth}.size() + 2 * product_size,
              input_size = Inputs{rows, depth, forms}.size();
  const int threads = team_size(call.threads, strips * width * depth * rows);
  // A single row is cheaper to prepare once per worker than to wait for.
  const bool shared = rows > 1;
  float* memory = scratch(threads * own_size + (shared ? 1 : threads) * input_size);
  Shares shares(strips, threads);

  in_parallel(threads, [&](Worker worker) {
    float* own = memory + worker.id * own_size;
    const Workspace space{depth, own + 2 * product_size};
    const Inputs inputs{rows, depth, forms,
                        memory + threads * own_size + (shared ? 0 : worker.id * input_size)};
    const Worker loader = shared ? worker : Worker{0, 1};
    for (Index r = loader.begin(rows); r < loader.end(rows); r++)
      inputs.load(r, call.input.dtype, call.input.at(first_row + r), space.spare());
    loader.wait_for_team();

    Projector projector{call, inputs, first_row, width, space, {own, own + product_size}};
    shares.work(worker, [&](Index strip) { projector.run(strip); });
  });
}

void project(const Projection& call) {
  for (Index row = 0; row < call.input.count; row += ROW_CHUNK)
    project_rows(call, row, std::min(ROW_CHUNK, call.input.count - row));
}

void project_linear(const LinearArgs& call) { project(call.projection); }

}  // namespace
