// The product of many rounded inputs with a panel of integers.
#pragma once

#include "gemm/workspace.h"

namespace {

// Views a chunk of a strip of weights, transposed. It is a series of blocks, whose products are summed as
// integers. A block has `words` rows of PANEL words, and then a row with each column's scale.
struct IntegerPanel {
  float* data;
  Index blocks, words;

  float* at(Index block, Index word) const { return data + (block * (words + 1) + word) * PANEL; }
  float* scales(Index block) const { return at(block, words); }
};

// `Product` says where a record has a block's inputs, and how to multiply them. If they come in several
// PARTS, each is a byte, and the highest is first.
template <class Product, int rows>
void multiply_integer_tile(const float* records, IntegerPanel panel, float* c) {
  constexpr Index NEXT = Product::Record::SIZE;
  const Index words = Product::words_of(panel), fetched = ceil_div(TILE_ROWS * NEXT / 16, panel.blocks) * 64;
  const char* upcoming = reinterpret_cast<const char*>(records + TILE_ROWS * NEXT);
  const float* b = panel.data;
  for (Index block = 0; block < panel.blocks; block++, b += PANEL, upcoming += fetched) {
    prefetch<FIRST_CACHE>(upcoming, fetched);
    const Product product(block, words);
    Ints sums[rows][TILE_VECTORS];
    UNROLL for (int r = 0; r < rows; r++) {
      UNROLL for (int v = 0; v < TILE_VECTORS; v++) sums[r][v] = product.start(records + r * NEXT);
    }
    UNROLL for (int part = 0; part < Product::PARTS; part++) {
      if (part > 0) {
        b -= words * PANEL;
        UNROLL for (int r = 0; r < rows; r++) {
          UNROLL for (Ints& sum : sums[r]) sum *= 256;
        }
      }
      Index w = 0;
      do {  // GCC spills the sums if the loop could be empty.
        Bits right[TILE_VECTORS];
        UNROLL for (int v = 0; v < TILE_VECTORS; v++) right[v] = (Bits)vec(b + v * LANES);
        UNROLL for (int r = 0; r < rows; r++) {
          const SharedWord left = SharedWord{} + product.word(records + r * NEXT, w * Product::PARTS + part);
          UNROLL for (int v = 0; v < TILE_VECTORS; v++) sums[r][v] = Product::add(sums[r][v], right[v], left);
        }
      } while (b += PANEL, ++w < words);
    }
    UNROLL for (int r = 0; r < rows; r++) {
      const Vec unit = splat(product.unit(records + r * NEXT));
      UNROLL for (int v = 0; v < TILE_VECTORS; v++) {
        vec(c + r * PANEL + v * LANES) += to_floats(Product::total(sums[r][v])) * (vec(b + v * LANES) * unit);
      }
    }
  }
}

// c[rows, PANEL] += inputs[rows, chunk] @ panel, for the chunk that starts at column `begin`. Meanwhile it
// fetches as large a part of the weight's next strip, so that packing does not wait for memory.
template <class Product, class Strip>
void multiply_integers(Records<typename Product::Record> inputs, Index begin, IntegerPanel panel, float* c,
                       const Strip& strip) {
  const Index bytes = Strip::bytes_of(std::min(Product::Record::COLUMNS, strip.space.depth - begin)) * PANEL;
  const Index fetched = round_up(ceil_div(bytes * TILE_ROWS, inputs.rows), 64);
  const char* upcoming = strip.at(PANEL) + Strip::bytes_of(begin) * PANEL;
  for (Index r = 0; r < inputs.rows; r += TILE_ROWS, upcoming += fetched) {
    prefetch(upcoming, fetched);
    with_count<TILE_ROWS>(inputs.rows - r, [&](auto count) {
      multiply_integer_tile<Product, count.value>(inputs.at(begin, r), panel, c + r * PANEL);
    });
  }
}

}  // namespace
