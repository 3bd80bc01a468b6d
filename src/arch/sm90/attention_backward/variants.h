// The table of Hopper's fused backward kernels.
#pragma once

#include "arch/cuda/attention/variants.h"

namespace softfuse::backward::fused {

inline constexpr int kTileKeys = 128;
// dQ is summed in square tiles of this side.
inline constexpr int kDqTileSide = 64;
inline constexpr int kDqTileFloats = kDqTileSide * kDqTileSide;

struct Shape {
  SOFTFUSE_INLINE constexpr int panels() const { return dim / kDqTileSide; }
  SOFTFUSE_INLINE constexpr int dq_tiles() const { return block_queries / kDqTileSide * panels(); }
  SOFTFUSE_INLINE constexpr int key_columns() const { return dim + dim_v; }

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
};

struct Variant {
  Shape shape;
  cuda::LocalBytes local_bytes;
};

// The first that fits is the fastest.
// clang-format off
inline constexpr std::array kVariants = {
    //                   block    stages     cluster
    //       dim  dim_v  queries  Q  K  dQ   size
    Variant{{ 64,   64,   128,    2, 2,  1},     {0, 120, 232}},
    Variant{{128,  128,    64,    2, 1,  2},     {0, 32, 112}},
    Variant{{192,  128,    64,    2, 1,  1},     {64, 112, 104}},
    Variant{{256,  256,    64,    2, 1,  1,  2}, {0, 80, 56}},
};
// clang-format on

}  // namespace softfuse::backward::fused
