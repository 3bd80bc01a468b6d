// What the host hands to the wide backward kernel, for one side.
#pragma once

#include "arch/sm90/attention_backward/operands.h"
#include "arch/sm90/attention_backward_wide/variants.h"
#include "arch/sm90/attention_wide/cluster_shape.h"

namespace softfuse::backward::wide {

using sm90::wide::ClusterMemory;
using sm90::wide::ClusterShape;

// Of a block's part of each product. The weights wait in registers for the second product, and only
// plain 16-bit ones leave room for the full width.
constexpr int columns_for(Arithmetic arithmetic, Scores scores) {
  return arithmetic <= Arithmetic::kFloat16 && scores == Scores::kPlain ? 256 : 128;
}

// The crew's parts are those of the first gradient.
struct Params : CommonParams, ClusterMemory {
  Schedule schedule;
  int value_parts;  // Of v's gradient; 0 on the queries' side
  float* sums;      // Each block's own, between a tile's segments
  SideMaps own;
  SideMaps other;
  SideMaps other_by_step;
};

// Each is compiled in a file of its own. The biased kernels serve modified scores too.
template <int kVariant, Scores kScores>
void launch_tiles(const Params& params, int clusters, void* stream);

}  // namespace softfuse::backward::wide
