// What one CPU thread does with one work item: up to four tiles of queries, which share their keys.
#pragma once

#include "arch/cpu/isa.h"
#include "ops/attention/partials.h"
#include "ops/attention/schedule/work.h"

namespace softfuse::cpu {

inline constexpr int kTileRows = 64;
inline constexpr int kMaxTiles = 4;
inline constexpr int kBlockKeys = 96;

// An odd number of cache lines, so that a column's values fall in all of the cache's sets.
SOFTFUSE_INLINE ptrdiff_t block_pitch(const AttentionProblem& problem) {
  constexpr ptrdiff_t kLineFloats = 16;
  return (ceil_div<ptrdiff_t>(max(problem.dim, problem.dim_v), kLineFloats) | 1) * kLineFloats;
}

// One float for each row of a tile.
struct alignas(64) TileColumn {
  float of_row[kTileRows];
};

// A thread's scratch. A vector's lanes are rows, so the softmax never reduces across lanes.
struct TileScratch {
  // A tile has its queries, then its output accumulator, and then its scores.
  SOFTFUSE_INLINE static ptrdiff_t tile_columns(const AttentionProblem& problem) {
    return problem.dim + problem.dim_v + kBlockKeys;
  }

  TileColumn* tiles;
  float* block;  // [kBlockKeys][block_pitch], for keys and then values
};

struct TileTask {
  const AttentionProblem& problem;
  const AttentionResults& results;
  const Partials& partials;
  Work work;
  TileScratch scratch;
};

// Each is compiled in a file of its own.
template <Isa kIsa>
void attend_tile(const TileTask& task);

}  // namespace softfuse::cpu
