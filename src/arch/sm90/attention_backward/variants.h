// The table of Hopper's fused backward kernels.
#pragma once

#include "arch/cuda/attention/variants.h"

namespace softfuse::backward::fused {

using cuda::kNone;

inline constexpr int kTileKeys = 128;
inline constexpr int kWorkStages = 4;
// dQ is summed in square tiles of this side.
inline constexpr int kDqTileSide = 64;
inline constexpr int kDqTileFloats = kDqTileSide * kDqTileSide;

struct Shape {
  SOFTFUSE_INLINE constexpr int panels() const { return ceil_div(dim, kDqTileSide); }
  // The accumulators in the workspace are laid out for whole panels.
  SOFTFUSE_INLINE constexpr int summed_columns() const { return panels() * kDqTileSide; }
  SOFTFUSE_INLINE constexpr int dq_tiles() const { return block_queries / kDqTileSide * panels(); }
  SOFTFUSE_INLINE constexpr int key_columns() const { return summed_columns() + dim_v; }

  // A bias takes the room of the second stage of keys, or of dQ.
  constexpr Shape for_scores(cuda::Scores scores) const {
    if (scores != cuda::Scores::kBiased) return *this;
    return {dim, dim_v, block_queries, stages, 1, 1, cluster_size, 128 / block_queries};
  }

  // The largest head dims it serves.
  int dim;
  int dim_v;
  int block_queries;
  int stages;
  int key_stages;
  int dq_stages;  // For each consumer
  // Where one's registers cannot hold both dK and dV, a tile has a pair of CTAs. The first has the
  // keys and queries, and the second the values and dO.
  int cluster_size = 1;
  int bias_stages = 0;  // For each consumer
};

struct Variant {
  Shape shape;
  cuda::LocalBytes local_bytes;
};

// The first that fits, and `serves` the scores, is the fastest.
// clang-format off
inline constexpr std::array kVariants = {
    //                   block    stages     cluster
    //       dim  dim_v  queries  Q  K  dQ   size
    Variant{{ 64,   64,   128,    2, 2,  1},     {0, 160, 160, 224, 160, 256}},
    Variant{{ 96,   96,    64,    2, 1,  2},     {0, kNone, kNone, kNone, kNone, kNone}},
    Variant{{128,  128,    64,    2, 1,  2},     {0, 160, 80, 224, 160, 192}},
    Variant{{192,  128,    64,    2, 1,  1},     {64, 288, 112, 256, kNone, 256}},
    Variant{{160,  160,    64,    2, 1,  2,  2}, {0, kNone, kNone, kNone, kNone, kNone}},
    Variant{{256,  256,    64,    2, 1,  1,  2}, {0, 160, 80, 192, kNone, 160}},
};
// clang-format on

}  // namespace softfuse::backward::fused
