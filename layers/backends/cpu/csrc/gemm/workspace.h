// The memory in which a worker multiplies inputs by a weight.
#pragma once

#include "gemm/activation_split.h"
#include "gemm/microkernels.h"

namespace {

constexpr Index FEW_ROWS = 16;  // up to here, transposing the weights costs more than it saves
// A narrow panel runs best from the first cache. A wide one fits there only if it is too shallow to pay
// for loading and storing its sums, so it runs from the second.
constexpr Index DEPTH_CHUNK = PANEL > 16 ? 768 : 8192 / PANEL;

// Inputs are padded with zeros to whole runs. An odd number of cache lines a row keeps the rows of a tile
// out of each other's cache sets.
constexpr Index padded_row(Index depth) { return round_up(depth, RUN) + 16; }

constexpr int STREAMS = 4, PAIR = 2;  // a tile of quantized products: rows of the weight, and of the input

// Lays out one worker's memory for multiplying `rows` inputs by weights of `depth` columns.
struct Workspace {
  Index rows, depth;
  float* memory;
  const Index groups = round_up(ceil_div(depth, RUN), 16) + 16;  // the most, and a vector of zeros
  const Index limb_size = round_up((depth / SPAN + 1) * SPAN_FLOATS, 16);
  std::pair<Index, bool> prepared_for{};  // the inputs: for which size of group, and whether as limbs

  // These serve many inputs.
  float* panel() const { return scales(STREAMS * PAIR); }
  float* values() const { return panel() + DEPTH_CHUNK * PANEL; }  // expanded rows of the weight
  // These serve each of a few inputs.
  float* sums(Index r) const { return panel() + r * (2 * groups + limb_size); }  // over each group
  float* units(Index r) const { return sums(r) + groups; }
  float* limbs(Index r) const { return units(r) + groups; }
  float* scales(Index i) const { return memory + i * groups; }

  Index size() const {
    const Index many = DEPTH_CHUNK * PANEL + std::max(PANEL * DEPTH_CHUNK, 4 * padded_row(depth));
    return STREAMS * PAIR * groups + std::max(many, rows <= FEW_ROWS ? rows * (2 * groups + limb_size) : 0);
  }
};

// Converts a row of inputs into scratch memory, and pads it.
inline void load_input(Dtype dtype, float* to, const char* from, Index depth) {
  widen(dtype, to, from, depth);
  for (Index k = round_up(depth, LANES); k < round_up(depth, RUN); k += LANES) vec(to + k) = Vec{};
}

}  // namespace
