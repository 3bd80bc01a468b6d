// The order in which the wide backward kernel's producer and consumers take a tile.
#pragma once

#include "arch/sm90/attention_backward_wide/params.h"
#include "arch/sm90/attention_wide/stages.cuh"

namespace softfuse::backward::wide {

using sm90::wide::kBlockKeys;
using sm90::wide::kBlockRows;
using sm90::wide::kBoxRows;

template <Arithmetic kArithmetic, Scores kScores_, Side kSide_>
struct Config : sm90::wide::StageConfig<kArithmetic, columns_for(kArithmetic, kScores_)> {
  static constexpr Scores kScores = kScores_;
  static constexpr Side kSide = kSide_;
  static constexpr bool kLists = has_lists(kScores);
  static constexpr bool kTransposesScores = kSide == Side::kKeys;
};

template <class Config>
struct SharedStorage : sm90::wide::Stages<Config> {
  SOFTFUSE_DEVICE void init_barriers(const ClusterShape& cluster) {
    this->init_stages(cluster);
    scheduler.init(cluster.size(), sm90::wide::kConsumerWarps + 1);
  }

  tile::Scheduler<Work, Config::kWorkStages> scheduler;
};

// A segment is the steps of a tile whose dS, and on the keys' side P, the workspace holds at once.
struct Segment {
  // These take a step of the segment.
  SOFTFUSE_DEVICE int block(int step) const { return work.block_of(first + step); }
  template <bool kLists>
  SOFTFUSE_DEVICE int other_head(int step) const {
    return work.other_head_of<kLists>(first + step);
  }

  const Work& work;
  int first;
  int steps;  // 0 only if the tile has none
  bool is_last;
};

// Calls `compute_probs(segment)` for each segment that has steps, and `apply(segment, part)` for
// each of this CTA's parts. Those of dV count after the others.
template <class Config>
SOFTFUSE_DEVICE void walk(const Params& params, const Work& work, auto compute_probs, auto apply) {
  const ClusterShape& cluster = params.cluster;
  const int steps = ptx::uniform(work.steps());
#pragma unroll 1
  for (int first = 0; first == 0 || first < steps; first += cluster.segment_blocks) {
    const Segment segment{work, first, min(cluster.segment_blocks, steps - first),
                          first + cluster.segment_blocks >= steps};
    if (steps > 0) compute_probs(segment);
#pragma unroll 1
    for (int part = sm90::wide::CtaPlace<Config>(params).column;
         part < cluster.parts + params.value_parts; part += cluster.across)
      apply(segment, part);
  }
}

// Calls `take(this CTA's first step)` for each round. The last may end past the segment.
template <class Config>
SOFTFUSE_DEVICE void for_each_round(const Params& params, const Segment& segment, auto take) {
  const int own = sm90::wide::CtaPlace<Config>(params).column * Config::kOwnBlocks;
#pragma unroll 1
  for (int round = 0; round < segment.steps; round += params.cluster.across * Config::kOwnBlocks)
    take(round + own);
}

// Where a step's matrices lie among a segment's.
template <class Config>
SOFTFUSE_DEVICE int matrix_of(int step, bool is_probs) {
  return Config::kSide == Side::kKeys ? 2 * step + is_probs : step;
}

}  // namespace softfuse::backward::wide
