// The rows that a linear layer multiplies, prepared in each form that one of its weights wants.
#pragma once

#include "gemm/microkernels.h"
#include "gemm/rounded_inputs.h"

namespace {

enum Form : unsigned { AS_FLOATS = 1, AS_INT16 = 2, AS_INT8 = 4 };

// Inputs are padded with zeros to whole runs. An odd number of cache lines a row keeps the rows of a tile
// out of each other's cache sets.
constexpr Index padded_row(Index depth) { return round_up(depth, RUN) + 16; }

// Views the records of all rows. Those of a chunk are adjacent, so a product reads them as one stream.
template <class Record>
struct Records {
  float* data;
  Index rows;

  float* at(Index column, Index r = 0) const {
    return data + (column / Record::COLUMNS * rows + r) * Record::SIZE;
  }

  void fill(Index r, const float* x, Index depth) const {
    for (Index k = 0; k < depth; k += Record::COLUMNS)
      Record::fill(at(k, r), x + k, std::min(Record::COLUMNS, depth - k));
  }
};

struct Inputs {
  Index rows, depth;
  unsigned forms;
  float* memory;

  Floats floats() const { return {memory, padded_row(depth), 1}; }
  Records<Int16Record> int16() const { return {memory + size_of(AS_FLOATS), rows}; }
  Records<Int8Record> int8() const { return {int16().data + size_of(AS_INT16), rows}; }
  Index size() const { return size_of(AS_FLOATS) + size_of(AS_INT16) + size_of(AS_INT8); }

  // `spare` has room for a padded row.
  void load(Index r, Dtype dtype, const char* from, float* spare) const {
    float* x = forms & AS_FLOATS ? floats().at(r) : spare;
    widen(dtype, x, from, depth);
    for (Index k = round_up(depth, LANES); k < round_up(depth, RUN); k += LANES) vec(x + k) = Vec{};
#if defined(HAS_PAIR_PRODUCTS) || defined(HAS_SPLIT_PRODUCTS)
    if (forms & AS_INT16) int16().fill(r, x, depth);
#endif
#ifdef HAS_QUAD_PRODUCTS
    if (forms & AS_INT8) int8().fill(r, x, depth);
#endif
  }

 private:
  Index size_of(Form form) const {
    if (!(forms & form)) return 0;
    if (form == AS_INT16) return rows * ceil_div(depth, Int16Record::COLUMNS) * Int16Record::SIZE;
    if (form == AS_INT8) return rows * ceil_div(depth, Int8Record::COLUMNS) * Int8Record::SIZE;
    return rows * padded_row(depth);
  }
};

}  // namespace
