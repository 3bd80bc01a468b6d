// One tile of queries and the keys it walks through: what a worker takes at a time.
#pragma once

#include "base/divisor.h"
#include "ops/attention/mask/iterator.h"
#include "ops/attention/schedule/tile_order.h"

namespace softfuse {

// Where a tile's rows lie among the unfinished ones of ops/attention/partials.h.
struct PartialPlace {
  // Both count from the tile's first.
  SOFTFUSE_INLINE int row(int query, int head) const { return first_row + query * pitch + head; }

  int first_row = 0;
  int pitch = 0;
};

// Queries and keys count from the sequence's first.
struct Work {
  Sequence sequence;
  TileShape shape;
  int kv_head = 0;
  int first_head = 0;
  int heads = 0;  // Fewer than the shape's where it is wider than what is left of the group
  Range queries;
  int list_index = 0;       // Tiles of different heads share a list, unless their masks differ.
  KeyBlocks blocks;         // None only when there is no more work
  bool is_partial = false;  // Other keys of these rows are still to be added.
  PartialPlace partial;
};

struct Tiling {
  Tiling() = default;
  Tiling(TileShape tile_shape, int kv_heads, int group_heads)
      : shape(tile_shape),
        tokens(shape.tokens),
        group(group_heads),
        groups_per_kv_head(ceil_div(group, shape.heads())),
        head_groups(kv_heads * groups_per_kv_head.value()) {}

  SOFTFUSE_INLINE int tiles_along(const Sequence& sequence) const {
    return tokens.quotient_up(sequence.queries.size());
  }

  SOFTFUSE_INLINE void place_rows(Work& work, const Sequence& sequence, TilePlace place) const {
    work.sequence = sequence;
    work.shape = shape;
    work.kv_head = groups_per_kv_head.quotient(place.head_group);
    const int heads_before = groups_per_kv_head.remainder(place.head_group) << shape.heads_log2;
    work.first_head = work.kv_head * group + heads_before;
    work.heads = min(shape.heads(), group - heads_before);
    work.queries = block_of({0, sequence.queries.size()}, place.tile, shape.tokens);
  }

  TileShape shape;
  Divisor tokens;
  int group = 0;
  Divisor groups_per_kv_head;
  Divisor head_groups;  // In each sequence
};

}  // namespace softfuse
