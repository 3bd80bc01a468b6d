// The rows that TMA brings for a tile, and for a block of the other side.
#pragma once

#include "arch/sm90/tile/shared_tile.cuh"
#include "ops/attention/backward/work.h"

namespace softfuse::backward {

// Both take where a box starts, counted back from the end of the tile or the block.
SOFTFUSE_DEVICE tile::RowRun own_run(const Work& work, int rows_from_end) {
  const int first = work.view.queries.begin;
  return {work.outer,
          {first + max(work.rows.begin, work.first_live_row), first + work.rows.end},
          work.head,
          rows_from_end};
}

template <bool kLists>
SOFTFUSE_DEVICE tile::RowRun other_run(const Work& work, int block, int head, int block_rows) {
  const int first = work.view.keys.begin;
  const Range rows = work.others<kLists>(block, block_rows);
  return {work.outer,
          {first + max(rows.begin, work.first_live_other), first + rows.end},
          head,
          block_rows};
}

}  // namespace softfuse::backward
