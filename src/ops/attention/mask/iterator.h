// The blocks that a tile visits, in either pass. A full block keeps all its scores, a partial one
// needs the mask of each row, and an empty one is not visited.
//
// Under a band they are a range. Under any other mask they are a list, which a kernel looks for
// only if it was compiled with `kLists`.
#pragma once

#include "ops/attention/mask/mask.h"

namespace softfuse {

struct alignas(16) ListedBlock {
  struct Visit {
    uint32_t head : 30;  // Past the first that a tile of keys meets
    uint32_t is_partial : 1;
    uint32_t keeps_its_keys : 1 = 0;  // For every query. It is then partial only if it is short.
  };

  Range rows;        // Of the other side. They lie at the end of the block.
  int earlier_tile;  // 1 + the last tile of keys before this one that visits it too, or 0
  Visit visit;
};

// Of a list of the forward pass.
struct alignas(16) ListHeader {
  Range last_block;  // Its first part
  int blocks;
  int rest;  // The first key that found no room in the list, or 0
};

// The forward pass's blocks of keys, counted from the first visited. A kernel may put a block
// together from `kParts` entries of the list, so that short runs of keys fill it.
struct KeyBlocks {
  // A copy for a mainloop's registers. It goes from the last block to the first: that is where the
  // band and the sequence end, and with ALiBi the maximum.
  struct Iterator {
    template <bool kLists>
    SOFTFUSE_INLINE bool is_partial() const {
      return !full.contains(index) && (!kLists || (partial_bits >> index % 32 & 1) != 0);
    }

    int index;
    Range full;
    uint32_t partial_bits;  // Of the 32 blocks around it, since asking the list would take long
  };

  // Takes one KV split of `all`. Splits end at the ends of blocks, and may be empty.
  SOFTFUSE_INLINE void take(Band band, const Sequence& sequence, Range queries, Range all,
                            int split, int splits, int block_keys) {
    keys = splits == 1 ? all : split_of(all, split, splits, block_keys);
    count = count_blocks(keys, block_keys);
    const Range common = band.kept_by_all(sequence, queries);
    full = {ceil_div(max(common.begin - keys.begin, 0), block_keys),
            (min(common.end, keys.end) - keys.begin) / block_keys};
  }

  template <bool kLists>
  SOFTFUSE_INLINE bool is_listed() const {
    return kLists && list != nullptr;
  }

  SOFTFUSE_INLINE void take(const ListedBlock* listed, int blocks) {
    *this = {keys, {}, blocks, ~0U, listed};
  }

  SOFTFUSE_INLINE Iterator last() const { return {count - 1, full, last_partial_bits}; }

  // Each part lies at the end of its columns, and an empty one comes first.
  template <bool kLists, int kParts = 1>
  SOFTFUSE_INLINE Range keys_of(int block, int block_keys, int part = 0) const {
    if (is_listed<kLists>()) return list[block * kParts + part].rows;
    const Range all = block_of(keys, block, block_keys);
    if constexpr (kParts == 1) return all;
    static_assert(kParts <= 2);
    const int middle = all.begin + (all.size() > block_keys / 2 ? block_keys / 2 : 0);
    return {part == 0 ? all.begin : middle, part == 0 ? middle : all.end};
  }

  template <bool kLists, int kParts = 1>
  SOFTFUSE_INLINE bool is_partial(int index) const {
    if (!is_listed<kLists>()) return !full.contains(index);
    uint32_t any = 0;
    for (int part = 0; part < kParts; ++part) any |= list[index * kParts + part].visit.is_partial;
    return any != 0;
  }

  // For an iterator at that block, by a team of 32.
  template <int kParts>
  SOFTFUSE_INLINE uint32_t find_partial_bits(auto team, int index) const {
    return team.vote(is_partial<true, kParts>(min(index / 32 * 32 + team.lane(), index)));
  }

  Range keys;  // From the first block's to the last one's, under the band
  Range full;
  int count = 0;  // A tile without keys has one, which is empty.
  uint32_t last_partial_bits = ~0U;
  const ListedBlock* list = nullptr;
};

// The backward pass's blocks, of keys for a tile of queries and of queries for a tile of keys.
// Under a band a block's number counts back from the end of its sequence, whichever tile visits it.
// Otherwise it is its place in the list.
struct BlocksFromEnd {
  // In `view` and `band`, the tile's own side stands as the queries. Block 0 lacks `overhang` rows.
  SOFTFUSE_INLINE static Range visited_by(Band band, const Sequence& view, Range rows,
                                          int block_rows, int overhang) {
    const Range kept = band.kept_by_any(view, rows);
    if (kept.size() <= 0) return {};
    const auto block_with = [&](int other) {
      const int from_end = view.keys.size() - 1 - other;
      return static_cast<int>((static_cast<unsigned>(from_end) + overhang) / block_rows);
    };
    return {block_with(kept.end - 1), block_with(kept.begin) + 1};
  }

  SOFTFUSE_INLINE static Range full_for(Band band, const Sequence& view, Range rows,
                                        int block_rows) {
    const Range common = band.kept_by_all(view, rows);
    const int others = view.keys.size();
    return {ceil_div(others - common.end, block_rows), (others - common.begin) / block_rows};
  }

  template <bool kLists>
  SOFTFUSE_INLINE bool is_listed() const {
    return kLists && list != nullptr;
  }

  SOFTFUSE_INLINE int count() const { return visited.size(); }

  // These give or take numbers, in the order of the visits.
  SOFTFUSE_INLINE int operator[](int index) const { return visited.begin + index; }
  SOFTFUSE_INLINE static void advance(int& block, bool is_due = true) { block += is_due ? 1 : 0; }
  SOFTFUSE_INLINE bool is_past(int block) const { return block >= visited.end; }

  template <bool kLists>
  SOFTFUSE_INLINE ListedBlock::Visit visit(int block) const {
    if (is_listed<kLists>()) return list[block].visit;
    return {0, !full.contains(block)};
  }

  Range visited;
  Range full;
  Range visited_before;  // By a tile of keys that was fetched earlier, under a band
  const ListedBlock* list = nullptr;
};

}  // namespace softfuse
