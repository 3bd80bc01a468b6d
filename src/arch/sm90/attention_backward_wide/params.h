// What the host hands to the wide backward kernel, for one side.
#pragma once

#include "arch/cuda/attention_backward/tile_lists.h"
#include "arch/sm90/attention_backward/operands.h"
#include "arch/sm90/attention_backward_wide/variants.h"
#include "arch/sm90/attention_wide/cluster_shape.h"

namespace softfuse::backward::wide {

using sm90::wide::ClusterMemory;
using sm90::wide::ClusterShape;

// Of a CTA's part of each GEMM. P waits in registers for the second GEMM, and only plain 16-bit
// scores leave room for the full width.
constexpr int columns_for(Arithmetic arithmetic, Scores scores) {
  return arithmetic <= Arithmetic::kFloat16 && are_dot_products(scores) ? 256 : 128;
}

// The cluster's parts are those of the first gradient.
struct Params : CommonParams, ClusterMemory {
  Schedule schedule;
  TileLists lists;
  int value_parts;  // Of dV; 0 on the queries' side
  float* sums;      // Each CTA's own, between a tile's segments
  SideMaps own;
  SideMaps other;
  SideMaps other_by_step;
};

// Each is compiled in a file of its own.
template <int kVariant, Scores kScores>
void launch_tiles(const Params& params, int clusters, void* stream);

}  // namespace softfuse::backward::wide
