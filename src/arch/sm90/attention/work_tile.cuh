// What Hopper's kernels add to a work tile.
#pragma once

#include "arch/cuda/attention/work_tile.cuh"
#include "arch/sm90/attention/params.h"
#include "arch/sm90/tile/shared_tile.cuh"

namespace softfuse::sm90 {

struct alignas(16) WorkTile : cuda::WorkTile {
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

  int rotation;  // Warpgroup w takes the rows of warpgroup w + rotation, counted round.
  bool ping_pongs;
  ptx::Reuse key_reuse;
  bool has_prefill_shape;
  int first_live_key;  // Where blocks are aligned, and so may start before it
  int empty_columns;   // Before the keys of the last block
};

// For the epilogue, as a part of a kernel's Config.
struct StoresByTma {
  static SOFTFUSE_DEVICE bool takes_tma(const cuda::CommonParams& params,
                                        const cuda::WorkTile& work) {
    return static_cast<const ForwardParams&>(params).out_takes_tma &
           static_cast<const WorkTile&>(work).has_prefill_shape;
  }
  static SOFTFUSE_DEVICE const CUtensorMap& out_map(const cuda::CommonParams& params) {
    return static_cast<const ForwardParams&>(params).out;
  }
};

}  // namespace softfuse::sm90
