// Sinkhorn's iteration on many small matrices, one in each lane.
#pragma once

#include "bindings/launch.h"
#include "core/simd.h"

namespace {

struct SinkhornArgs : Call {
  Rows logits = in.rows("logits", Dtype::float32);  // [matrices, size, size]
  float* output = in.array<float>("output", logits.size());
  Index size = logits.width, matrices = logits.count / size, rounds = in.integer("rounds");
  float epsilon = in.real("epsilon");
};

// Divides each line by its sum. Lines are `across` cells apart, and the cells of one are `along` apart.
inline void normalize_lines(const SinkhornArgs& call, Vec* cells, Index across, Index along) {
  for (Index line = 0; line < call.size; line++) {
    Vec sum{};
    for (Index i = 0; i < call.size; i++) sum += cells[line * across + i * along];
    for (Index i = 0; i < call.size; i++) cells[line * across + i * along] /= sum + call.epsilon;
  }
}

void sinkhorn(const SinkhornArgs& call) {
  const Index size = call.size, area = size * size;
  Vec* cells = &vec(scratch(area * LANES));
  for (Index first = 0; first < call.matrices; first += LANES) {
    const Index count = std::min<Index>(LANES, call.matrices - first);
    for (Index i = 0; i < area; i++) {
      for (Index m = 0; m < LANES; m++)
        cells[i][m] = m < count ? read<float>(call.logits.data + 4 * ((first + m) * area + i)) : 0.0f;
    }
    for (Vec* row = cells; row < cells + area; row += size) {
      Vec peak = row[0], sum{};
      for (Index i = 1; i < size; i++) peak = larger(row[i], peak);
      for (Index i = 0; i < size; i++) sum += row[i] = exp(row[i] - peak);
      for (Index i = 0; i < size; i++) row[i] = row[i] / sum + call.epsilon;
    }
    for (Index round = 0; round < call.rounds; round++) {
      if (round > 0) normalize_lines(call, cells, size, 1);
      normalize_lines(call, cells, 1, size);
    }
    for (Index m = 0; m < count; m++) {
      for (Index i = 0; i < area; i++) call.output[(first + m) * area + i] = cells[i][m];
    }
  }
}

}  // namespace
