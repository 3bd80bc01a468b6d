// How queries are cut into tiles, and the order in which workers take them.
#pragma once

#include "ops/attention/mask/band.h"

namespace softfuse {

// A tile's rows are `tokens` queries of `heads` neighbouring heads that share a KV head, with the
// head varying fastest. The fewer tokens a tile spans, the less of it a mask wastes.
struct TileShape {
  // As many heads as divide the GQA group and `head_limit`, a power of two that divides `rows`.
  SOFTFUSE_INLINE static TileShape packing(int rows, int group, int head_limit) {
    int heads_log2 = 0;
    while ((2 << heads_log2) <= head_limit && group % (2 << heads_log2) == 0) ++heads_log2;
    return {rows >> heads_log2, heads_log2};
  }

  // The whole GQA group, up to the limit, even if that leaves rows unused.
  SOFTFUSE_INLINE static TileShape covering(int rows, int group, int head_limit) {
    int heads_log2 = 0;
    while ((1 << heads_log2) < min(group, head_limit)) ++heads_log2;
    return {rows >> heads_log2, heads_log2};
  }

  SOFTFUSE_INLINE int heads() const { return 1 << heads_log2; }

  int tokens = 0;
  int heads_log2 = 0;
};

struct TilePlace {
  int head_group;  // The heads that share a tile; it stands for all their tiles in one sequence.
  int tile;        // Along the head group, from its first query.
};

// Long tiles go first, so that the last to finish is a short one. Doing that across all head groups
// at once would push their keys out of the cache, so it is done within sections: just enough head
// groups to even out the workers. Where all tiles cost the same, a section is one head group.
class TileOrder {
 public:
  // `lengths` is any of the sequences that the head groups belong to.
  SOFTFUSE_INLINE TileOrder(const Sequence& lengths, Band band, int tiles, int head_groups,
                            int workers)
      : tiles_(max(tiles, 1)), head_groups_(head_groups) {
    const int keys = lengths.keys.size();
    const int first = band.visible(lengths.position(0), keys).size();
    const int last = band.visible(keys - 1, keys).size();
    last_is_longest_ = last >= first;
    // Unevenness, in quarters of the longest tile.
    const int quarter = max(first, last) / 4 + 1;
    const int spread = max(first, last) - min(first, last);
    int quarters = 0;
    for (int step = 1; step < 4; ++step) quarters += spread >= step * quarter ? 1 : 0;
    const bool takes_all = quarters * workers >= size();
    section_ = takes_all ? head_groups : max(ceil_div(quarters * workers, tiles_), 1);
  }

  SOFTFUSE_INLINE int size() const { return tiles_ * head_groups_; }

  SOFTFUSE_INLINE TilePlace operator[](int index) const {
    // Counted from the end, so a short section comes first and a full one evens out the finish.
    const int from_end = size() - 1 - index;
    const int head_groups_after =
        section_ == head_groups_ ? 0 : from_end / (section_ * tiles_) * section_;
    const int width = min(section_, head_groups_ - head_groups_after);
    const int within = from_end - head_groups_after * tiles_;
    const int shorter_tiles = within / width;
    return {head_groups_ - 1 - head_groups_after - within % width,
            last_is_longest_ ? shorter_tiles : tiles_ - 1 - shorter_tiles};
  }

 private:
  int tiles_;
  int head_groups_;
  int section_;
  bool last_is_longest_;
};

}  // namespace softfuse
