// Which keys a query keeps: those that the band, its spans and every table keep.
#pragma once

#include "ops/attention/mask/block_table.h"
#include "ops/attention/mask/spans.h"

namespace softfuse {

// Queries and keys count from their sequence's first.
struct Mask {
  // The blocks under a band follow from arithmetic. Under any other mask each tile lists its own.
  SOFTFUSE_INLINE bool needs_lists() const { return spans.count + table_count > 0; }

  bool depends_on_keys_alone() const {
    return table_count == 1 && tables[0].ignores_queries && !varies_with_head && spans.count == 0 &&
           !band.is_bounded();
  }

  // Bit i of each word says whether that query keeps key `first_key + i`, which need not exist.
  template <int kQueries>
  SOFTFUSE_INLINE void find_kept(const Sequence& sequence, int head, const int (&queries)[kQueries],
                                 int first_key, uint32_t (&kept)[kQueries]) const {
    for (uint32_t& word : kept) word = spans.count > 0 ? 0 : ~0U;
    SOFTFUSE_DO_NOT_UNROLL
    for (int span = 0; span < spans.count; ++span) {
      for (int i = 0; i < kQueries; ++i)
        kept[i] |= spans.of(sequence, queries[i], span).bits_from(first_key);
    }
    SOFTFUSE_DO_NOT_UNROLL
    for (int table = 0; table < table_count; ++table) {
      tables[table].drop(sequence, head, queries, first_key, kept);
    }
    for (int i = 0; i < kQueries; ++i)
      kept[i] &= band.row(sequence, queries[i]).bits_from(first_key);
  }

  SOFTFUSE_INLINE uint32_t find_kept(const Sequence& sequence, int head, int query,
                                     int first_key) const {
    uint32_t kept[1];
    find_kept(sequence, head, {query}, first_key, kept);
    return kept[0];
  }

  // These two narrow a cover. The summary is that of the queries' spans.
  SOFTFUSE_INLINE Cover under_ranges(const Sequence& sequence, Range queries,
                                     const SpanSummary* summary, Range keys) const {
    const Cover own{intersect(band.kept_by_any(sequence, queries), keys),
                    band.kept_by_all(sequence, queries).contains(keys)};
    if (spans.count == 0) return own;
    const Cover narrowed = summary->cover(own.keys, spans.count);
    return {narrowed.keys, own.is_full && narrowed.is_full};
  }

  SOFTFUSE_INLINE Cover under_tables(int sequence, int head, Range queries, Cover cover) const {
    SOFTFUSE_DO_NOT_UNROLL
    for (int table = 0; table < table_count && !cover.keys.is_empty(); ++table) {
      const Cover narrowed = tables[table].cover(sequence, head, queries, cover.keys);
      cover = {narrowed.keys, cover.is_full && narrowed.is_full};
    }
    return cover;
  }

  Band band;
  int table_count = 0;
  bool varies_with_head = false;
  KeySpans spans;
  BlockTable tables[2];  // Of a `BlockMask` and a boolean bias. The first has the narrower blocks.
};

}  // namespace softfuse
