// One tile of queries and the keys it walks through: what a worker takes at a time.
#pragma once

#include "math/key_range.h"
#include "math/portable.h"
#include "math/sequence.h"
#include "math/tile_order.h"

namespace softfuse {

// Queries and keys count from the sequence's first.
struct Work {
  Sequence sequence;
  int first_head = 0;
  Range queries;
  Range keys;
  Range unmasked_blocks;
  int blocks = 0;  // 0 only when there is no more work
};

struct Tiling {
  SOFTFUSE_INLINE int tiles_along(const Sequence& sequence) const {
    return ceil_div(sequence.queries.size(), shape.tokens);
  }

  // `strip` counts runs of heads within the sequence.
  SOFTFUSE_INLINE Work work(const Sequence& sequence, int strip, int tile, Band band) const {
    const Range queries = block_of({0, sequence.queries.size()}, tile, shape.tokens);
    const Range positions = sequence.positions(queries);
    const Range keys = band.visible_to_any(positions, sequence.keys.size());
    const Range common = band.visible_to_all(positions, sequence.keys.size());
    return {sequence,
            strip << shape.heads_log2,
            queries,
            keys,
            blocks_inside(keys, common, block_keys),
            count_blocks(keys, block_keys)};
  }

  TileShape shape;
  int block_keys = 0;
};

}  // namespace softfuse
