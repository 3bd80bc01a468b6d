// What one CPU thread does with one tile of queries.
#pragma once

#include "attention/partials.h"
#include "attention/problem.h"
#include "attention/work.h"
#include "cpu/isa.h"

namespace softfuse::cpu {

inline constexpr int kTileRows = 64;
inline constexpr int kBlockKeys = 96;

// One float for each row of a tile.
struct alignas(64) TileColumn {
  float of_row[kTileRows];
};

// A thread's scratch. Tiles are transposed, so that a vector's lanes are rows and the softmax never
// reduces across lanes.
struct TileScratch {
  TileColumn* queries;   // [dim]
  TileColumn* weighted;  // [dim_v]
  float* block;          // [kBlockKeys][the larger of the two], for keys and then values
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
