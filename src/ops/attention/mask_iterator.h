// The blocks that a tile visits, in either pass. A full block keeps all its scores, a partial one
// needs the mask of each row, and an empty one is not visited.
#pragma once

#include "ops/attention/mask.h"

namespace softfuse {

// The forward pass's blocks of keys, counted from the first visited. Only the last can be short.
struct KeyBlocks {
  // A copy for a mainloop's registers. It goes from the last block to the first: that is where the
  // band and the sequence end, and with ALiBi the maximum.
  struct Iterator {
    SOFTFUSE_INLINE bool is_partial() const { return !full.contains(index); }

    int index;
    Range full;
  };

  // Takes one KV split of `all`. Splits end at the ends of blocks, and may be empty.
  SOFTFUSE_INLINE void take(const Mask& mask, const Sequence& sequence, Range queries, Range all,
                            int split, int splits, int block_keys) {
    keys = splits == 1 ? all : split_of(all, split, splits, block_keys);
    count = count_blocks(keys, block_keys);
    const Range common = mask.kept_by_all(sequence, queries);
    full = {ceil_div(max(common.begin - keys.begin, 0), block_keys),
            (min(common.end, keys.end) - keys.begin) / block_keys};
  }

  SOFTFUSE_INLINE Iterator last() const { return {count - 1, full}; }
  SOFTFUSE_INLINE Range keys_of(int index, int block_keys) const {
    return block_of(keys, index, block_keys);
  }
  SOFTFUSE_INLINE bool is_partial(int index) const { return !full.contains(index); }

  Range keys;  // From the first block's to the last one's
  Range full;
  int count = 0;  // A tile without keys has one, which is empty.
};

// The backward pass's blocks, of keys for a tile of queries and of queries for a tile of keys. A
// block's number counts back from the end of its sequence, whichever tile visits it.
struct BlocksFromEnd {
  // In `view` and `mask`, the tile's own side stands as the queries.
  SOFTFUSE_INLINE static Range visited_by(const Mask& mask, const Sequence& view, Range rows,
                                          int block_rows) {
    const Range kept = mask.kept_by_any(view, rows);
    const int others = view.keys.size();
    if (kept.size() <= 0) return {};
    return {(others - kept.end) / block_rows, ceil_div(others - kept.begin, block_rows)};
  }

  SOFTFUSE_INLINE static Range full_for(const Mask& mask, const Sequence& view, Range rows,
                                        int block_rows) {
    const Range common = mask.kept_by_all(view, rows);
    const int others = view.keys.size();
    return {ceil_div(others - common.end, block_rows), (others - common.begin) / block_rows};
  }

  SOFTFUSE_INLINE int count() const { return visited.size(); }
  // These three give or take numbers, in the order of the visits.
  SOFTFUSE_INLINE int operator[](int index) const { return visited.begin + index; }
  SOFTFUSE_INLINE static void advance(int& block, bool is_due = true) { block += is_due ? 1 : 0; }
  SOFTFUSE_INLINE bool is_past(int block) const { return block >= visited.end; }
  SOFTFUSE_INLINE bool is_partial(int block) const { return !full.contains(block); }

  Range visited;
  Range full;
  Range visited_before;  // By a tile of keys that was fetched earlier
};

}  // namespace softfuse
