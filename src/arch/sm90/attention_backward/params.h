// What the host hands to the fused backward kernels.
#pragma once

#include "arch/cuda/attention_backward/tile_lists.h"
#include "arch/sm90/attention_backward/operands.h"
#include "arch/sm90/attention_backward/variants.h"

namespace softfuse::backward::fused {

// The float32 accumulators in the workspace.
struct Sums {
  SOFTFUSE_INLINE int64_t dq_tile_index(const CommonParams& params, int head, int query_block,
                                        int dq_tile) const {
    return (int64_t{head} * params.query_block_count + query_block) * shape.dq_tiles() + dq_tile;
  }

  // A key's row has the columns of both dK and dV.
  SOFTFUSE_INLINE float* key_row(const CommonParams& params, int outer, int token, int kv_head,
                                 int split) const {
    const int64_t in_chunk = params.problem.batch.is_packed() ? 0 : outer - params.chunk.first;
    const int64_t row =
        (in_chunk * params.problem.batch.keys.tokens + token) * params.problem.kv_heads + kv_head;
    return dkv_accum + (row * splits + split) * shape.key_columns();
  }

  Shape shape;
  int splits;
  float* dq_accum = nullptr;    // A dQ tile is [warp][8 columns][lane][4], as in registers.
  int* tiles_added = nullptr;   // For a query block's first two dQ tiles: 1 + a tile in them, or 0
  int* tiles_done = nullptr;    // For each head group of each sequence
  float* dkv_accum = nullptr;   // If there are splits
  float* flushed = nullptr;     // A tile for each CTA, if any is long enough
  bool is_cleared = false;      // The dQ accumulator starts as zeros, and all tiles add to it.
  bool tiles_store_dq = false;  // Each query meets just one tile, so dQ has no accumulator.
  float* of_parts = nullptr;    // A tile for each `TilePart`
};

struct Summing : CommonParams {
  SOFTFUSE_INLINE int* tiles_done(int in_chunk) const {
    return sums.tiles_done + int64_t{in_chunk} * schedule.head_groups;
  }

  Schedule schedule;
  Sums sums;
};

struct Params : Summing {
  SideMaps keys;
  SideMaps queries;
  CUtensorMap bias{};  // For `Scores::kBiased`
  TileLists lists{};
  int listing_steps = 0;  // How many steps go by while a tile lists its blocks
  bool blocks_share_mask = false;
};

// Each is compiled in a file of its own.
template <int kVariant, cuda::Scores kScores>
void launch_tiles(const Params& params, int workers, void* stream);

// Turns the accumulators into gradients. It must directly follow the tiles.
void launch_rounding(const Summing& params, void* stream);

}  // namespace softfuse::backward::fused
