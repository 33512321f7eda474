// One matrix per head, read where it lies in a larger weight: latent attention's absorbed expansions.
#pragma once

#include "bindings/launch.h"
#include "core/threads.h"
#include "gemm/policy.h"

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
  const Index width = padded_row(call.width), columns = call.transposed ? call.depth : call.width;
  // A sum over the rows of a weight has another scale for each term, so it stays in floats.
  const Form form = call.transposed ? form_for(call.weight, FEW_ROWS, false) : AS_FLOATS;
  const Index input_size = Inputs{FEW_ROWS, call.depth, form}.size();
  const Index own_size = input_size + FEW_ROWS * width + Workspace{columns}.size();
  const int threads = team_size(call.threads, call.tokens * call.heads * call.depth * call.width);
  float* memory = scratch(threads * own_size);
  in_parallel(threads, [&](Worker worker) {
    float* own = memory + worker.id * own_size;
    const Floats product{own + input_size, width, 1};
    const Workspace space{columns, product.at(FEW_ROWS)};
    for (Index head = worker.begin(call.heads); head < worker.end(call.heads); head++) {
      for (Index first = 0; first < call.tokens; first += FEW_ROWS) {
        const Index rows = std::min(FEW_ROWS, call.tokens - first),
                    first_row = head * call.share + call.first;
        const Inputs inputs{rows, call.depth, form, own};
        for (Index r = 0; r < rows; r++)
          inputs.load(r, call.dtype, call.input.at(0, first + r, head), space.spare());
        if (call.transposed) {
          multiply_strip(call.weight, first_row, call.width, inputs, form, space, product);
        } else {
          std::fill_n(product.data, rows * product.row, 0.0f);
          with_rows(call.weight, first_row, space,
                    [&](const auto& matrix) { matrix.add_rows(inputs.floats(), product, rows, call.depth); });
        }
        for (Index r = 0; r < rows; r++) {
          char* output = call.output + ((first + r) * call.heads + head) * call.width * size_of(call.dtype);
          narrow(call.dtype, output, product.at(r), call.width);
        }
      }
    }
  });
}

}  // namespace
