// The memory in which a worker multiplies inputs by a weight.
#pragma once

#include "gemm/inputs.h"

namespace {

constexpr Index FEW_ROWS = 16;  // up to here, transposing the weights costs more than it saves
// A narrow panel runs best from the first cache. A wide one fits there only if it is too shallow to pay
// for loading and storing its sums, so it runs from the second.
constexpr Index DEPTH_CHUNK = PANEL > 16 ? 768 : 8192 / PANEL;

constexpr int STREAMS = 4;  // the rows of a quantized weight that few inputs meet at a time

// Lays out one worker's memory for multiplying by weights of `depth` columns.
struct Workspace {
  Index depth;
  float* memory;
  const Index groups = round_up(ceil_div(depth, RUN), 16) + 16;  // the most, and a vector of zeros

  float* scales(Index stream) const { return memory + stream * groups; }
  float* zeros(Index stream) const { return scales(STREAMS + stream); }
  float* panel() const { return zeros(STREAMS); }
  float* spare() const { return panel() + panel_size(); }  // for rows on their way to another form

  Index size() const {
    return 2 * STREAMS * groups + panel_size() + std::max(PANEL * DEPTH_CHUNK, 4 * padded_row(depth));
  }

 private:
  // Few inputs need no panel, and keep a value for each of their groups there.
  Index panel_size() const { return std::max(DEPTH_CHUNK * PANEL, FEW_ROWS * groups); }
};

}  // namespace
