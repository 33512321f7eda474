// Where each sequence's tokens lie in [pages, page_size, heads, channels], and the writing of new ones.

struct Sequence {
  Index begin, first_new, end;  // positions
  Index batch, shift;           // the new token at position p is [batch, p + shift] of the call's tensors
  const int32_t* pages;         // its row of the table, or null if all its tokens lie in page `batch`
};

// With a table, row r has lengths[r] tokens, and the new ones are packed if there are `totals`.
// Without one, each batch row is a full page, and `totals` cut the only one into sequences.
struct Paging : Call {
  Index sequences = in.integer("sequences"), tokens = in.integer("tokens");  // new ones in a batch row
  Index page_size = in.integer("page_size"), table_width = in.integer("table_width");
  const int32_t* table = in.array<int32_t>("table");
  const Index *lengths = in.array<Index>("lengths"), *totals = in.array<Index>("totals");

  Sequence sequence(Index r) const {
    if (!table) {
      const Index begin = totals ? totals[r] : 0, end = totals ? totals[r + 1] : page_size;
      return {begin, std::max(begin, page_size - tokens), end, totals ? 0 : r, tokens - page_size, nullptr};
    }
    const Index end = lengths[r], shift = (totals ? totals[r + 1] : tokens) - end;
    return {0, (totals ? totals[r] : 0) - shift, end, totals ? 0 : r, shift, table + r * table_width};
  }

  // The page and the slot. A table is circular, so that a window reuses the pages behind it.
  std::pair<Index, Index> locate(const Sequence& sequence, Index position) const {
    if (!sequence.pages) return {sequence.batch, position};
    return {sequence.pages[position / page_size % table_width], position % page_size};
  }
};

struct Store : Call {
  Paging paging{{in}};
  Dtype dtype = in.dtype("dtype"), page_dtype = in.dtype("page_dtype");
  Heads key = in.heads("key", dtype), key_pages = in.heads("key_pages", page_dtype);
  Heads value = in.heads("value", dtype), value_pages = in.heads("value_pages", page_dtype);  // may be null
  const bool* mask = in.array<bool>("mask");  // [pages, page_size], or null
  Index heads = in.integer("heads"), head_size = in.integer("head_size");
  Index value_size = in.integer("value_size");
};

void store_tokens(const Store& call) {
  for (Index r = 0; r < call.paging.sequences; r++) {
    const Sequence sequence = call.paging.sequence(r);
    for (Index position = sequence.first_new; position < sequence.end; position++) {
      const std::pair<Index, Index> place = call.paging.locate(sequence, position);
      const bool real = !call.mask || call.mask[place.first * call.paging.page_size + place.second];
      const auto write = [&](const Heads& source, const Heads& pages, Index channels) {
        for (Index h = 0; h < call.heads; h++) {
          char* target = pages.at(place.first, place.second, h);
          convert(call.dtype, source.at(sequence.batch, position + sequence.shift, h), call.page_dtype,
                  target, channels);
          if (!real) std::memset(target, 0, channels * size_of(call.page_dtype));
        }
      };
      write(call.key, call.key_pages, call.head_size);
      if (call.value.data) write(call.value, call.value_pages, call.value_size);
    }
  }
}
