// Where each sequence's tokens lie in [pages, page_size, heads, channels], and the writing of new ones.
#pragma once

#include "bindings/launch.h"
#include "core/simd.h"

namespace {

struct Sequence {
  Index begin, first_new, end;  // positions; with more queries than keys, the first lie before `begin`
  Index batch, shift;           // the new token at position p is [batch, p + shift] of the call's tensors
  const int32_t* pages;         // its row of the block table, or null if all its tokens lie in page `batch`
};

// With a block table, row r has lengths[r] tokens, and the new ones are packed if there are `cu_seqlens`.
// Without one, each batch row is a full page, and `cu_seqlens` cut the only one into sequences.
// A sequence's new tokens end with its keys.
struct Paging : Call {
  Shape recent, pages;  // These are the shapes of the new tokens and of the pages.
  Index batch = recent[0], tokens = recent[1], page_size = pages[1];
  Rows packing = in.optional().rows("cu_seqlens", Dtype::int64);
  const Index* cu_seqlens = reinterpret_cast<Index*>(packing.data);
  Index sequences = cu_seqlens ? packing.size() - 1 : batch;
  Rows table = read_table();
  const Index* lengths = in.optional(!table.data).array<Index>("lengths", sequences);
  const Index* first_keys = in.optional().array<Index>("first_keys", sequences);  // with a block table
  const Index* cu_seqlens_q = in.optional().array<Index>("cu_seqlens_q", sequences + 1);  // without one

  Rows read_table() const {
    const Rows found = in.optional().rows("block_table", Dtype::int32);
    in.require(found.data ? found.count >= sequences : pages[0] >= batch,
               "each sequence needs a row of the block table, or else a page of its own");
    return found;
  }

  // Reads the flags of the real tokens, [pages, page_size], or null.
  const bool* read_mask() const { return in.optional().array<bool>("mask", pages[0] * page_size); }

  Sequence sequence(Index r) const {
    if (!table.data) {
      if (!cu_seqlens) return {0, page_size - tokens, page_size, r, tokens - page_size, nullptr};
      const Index begin = cu_seqlens[r], end = cu_seqlens[r + 1];
      const Index shift = cu_seqlens_q ? cu_seqlens_q[r + 1] - end : tokens - page_size;
      return {begin,  cu_seqlens_q ? cu_seqlens_q[r] - shift : std::max(begin, -shift), end, 0, shift,
              nullptr};
    }
    const Index end = lengths[r], shift = (cu_seqlens ? cu_seqlens[r + 1] : tokens) - end;
    const Index begin = first_keys ? first_keys[r] : 0, first_new = (cu_seqlens ? cu_seqlens[r] : 0) - shift;
    return {begin, first_new, end, cu_seqlens ? 0 : r, shift, reinterpret_cast<int32_t*>(table.at(r))};
  }

  // Returns the page and the slot. A block table is circular, so that a window reuses the pages behind it.
  std::pair<Index, Index> locate(const Sequence& sequence, Index position) const {
    if (!sequence.pages) return {sequence.batch, position};
    return {sequence.pages[position / page_size % table.width], position % page_size};
  }
};

// Returns the number of a new token among all of the call's.
inline Index token_at(const Paging& paging, const Sequence& sequence, Index position) {
  return sequence.batch * paging.tokens + position + sequence.shift;
}

struct StoreArgs : Call {
  Strided key = in.heads("key", FLOATS);
  Strided key_pages = in.heads("key_pages", FLOATS, {0, 0, key.shape[2], key.shape[3]});
  Paging paging{{in}, key.shape, key_pages.shape};
  Strided value = in.optional().heads("value", FLOATS, {paging.batch, paging.tokens});
  Strided value_pages =
      in.heads("value_pages", FLOATS, {paging.pages[0], paging.page_size, value.shape[2], value.shape[3]});
  const bool* mask = paging.read_mask();
};

void store_tokens(const StoreArgs& call) {
  for (Index r = 0; r < call.paging.sequences; r++) {
    const Sequence sequence = call.paging.sequence(r);
    for (Index position = sequence.first_new; position < sequence.end; position++) {
      const std::pair<Index, Index> place = call.paging.locate(sequence, position);
      const bool real = !call.mask || call.mask[place.first * call.paging.page_size + place.second];
      const auto write = [&](const Strided& source, const Strided& pages) {
        for (Index h = 0, channels = source.shape[3]; h < source.shape[2]; h++) {
          char* target = pages.at(place.first, place.second, h);
          convert(source.dtype, source.at(sequence.batch, position + sequence.shift, h), pages.dtype, target,
                  channels);
          if (!real) std::memset(target, 0, channels * size_of(pages.dtype));
        }
      };
      write(call.key, call.key_pages);
      if (call.value.data) write(call.value, call.value_pages);
    }
  }
}

}  // namespace
