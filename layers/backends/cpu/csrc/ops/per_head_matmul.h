// One matrix per head, read where it lies in a larger weight: latent attention's absorbed expansions.
#pragma once

#include "bindings/launch.h"
#include "core/threads.h"
#include "gemm/float_weight.h"

namespace {

struct HeadProductArgs : Call {
  Strided input = in.heads("input", FLOATS);  // [1, tokens, heads, depth]
  Dtype dtype = input.dtype;
  Index tokens = input.shape[1], heads = input.shape[2], depth = input.shape[3], width = in.integer("width");
  bool transposed = in.flag("transposed");  // A matrix is [width, depth] rather than [depth, width].
  Weight weight = in.weight("weight", transposed ? depth : width);
  Index share = weight.rows / heads, first = read_first();  // A head's matrix starts here in its rows.
  char* output = in.rows("output", dtype, tokens * heads * width).data;
  int threads = in.threads();

  Index read_first() const {
    const Index row = in.integer("first");
    in.require(row >= 0 && row <= share - (transposed ? width : depth),
               "a matrix must lie in its head's rows");
    return row;
  }
};

void multiply_heads(const HeadProductArgs& call) {
  const Index depth = padded_row(call.depth), width = padded_row(call.width);
  const Index columns = call.transposed ? call.depth : call.width;
  const Index own_size = FEW_ROWS * (depth + width) + Workspace{FEW_ROWS, columns}.size();
  const int threads = team_size(call.threads, call.tokens * call.heads * call.depth * call.width);
  float* memory = scratch(threads * own_size);
  in_parallel(threads, [&](Worker worker) {
    const Floats input{memory + worker.id * own_size, depth, 1}, product{input.at(FEW_ROWS), width, 1};
    for (Index head = worker.begin(call.heads); head < worker.end(call.heads); head++) {
      for (Index first = 0; first < call.tokens; first += FEW_ROWS) {
        const Index rows = std::min(FEW_ROWS, call.tokens - first);
        for (Index r = 0; r < rows; r++)
          load_input(call.dtype, input.at(r), call.input.at(0, first + r, head), call.depth);
        Workspace space{rows, columns, product.at(FEW_ROWS)};
        with_rows(call.weight, head * call.share + call.first, space, [&](const auto& matrix) {
          if (call.transposed) return matrix.multiply_few(input, product, rows, call.width);
          std::fill_n(product.data, rows * product.row, 0.0f);
          matrix.add_rows(input, product, rows, call.depth);
        });
        for (Index r = 0; r < rows; r++) {
          char* output = call.output + ((first + r) * call.heads + head) * call.width * size_of(call.dtype);
          narrow(call.dtype, output, product.at(r), call.width);
        }
      }
    }
  });
}

}  // namespace
