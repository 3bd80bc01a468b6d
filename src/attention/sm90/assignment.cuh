// Work, with what the scheduler has time to compute and the other warps have not.
#pragma once

#include "attention/sm90/params.h"
#include "attention/work.h"
#include "cuda/tile/shared_tile.cuh"

namespace softfuse::sm90 {

struct alignas(16) Assignment : Work {
  SOFTFUSE_DEVICE bool is_end() const { return blocks == 0; }

  SOFTFUSE_DEVICE const CUtensorMap& query_map(const ForwardParams& params) const {
    return has_prefill_shape ? params.prefill_queries : params.decode_queries;
  }

  // Both take where a box starts, counted back from the end of the tile or the block.
  SOFTFUSE_DEVICE tile::RowRun query_run(const Batch& batch, int rows_from_end) const {
    const int first = sequence.queries.begin;
    return {batch.outer_index(sequence),
            {first + queries.begin, first + queries.end},
            first_head,
            rows_from_end >> shape.heads_log2};
  }

  SOFTFUSE_DEVICE tile::RowRun key_run(const Batch& batch, Range block, int keys_from_end) const {
    const int first = sequence.keys.begin;
    return {batch.outer_index(sequence),
            {first + block.begin, first + block.end},
            kv_head,
            keys_from_end};
  }

  int missing_rows;  // Before the first query of a short tile
  int rotation;      // Warpgroup w takes the rows of warpgroup w + rotation, counted round.
  bool is_lone;      // One warpgroup has all the rows.
  hw::Reuse key_reuse;
  bool has_prefill_shape;
  bool resumes;      // Its partial rows hold the sums over earlier keys.
  float key_scale;   // For FP8 pages
  float out_factor;  // These two for any pages
  int first_live_key;
};

}  // namespace softfuse::sm90
