// The wide forward kernel's constants, and its shared memory.
#pragma once

#include "arch/sm90/attention/work_tile.cuh"
#include "arch/sm90/attention_wide/params.h"
#include "arch/sm90/attention_wide/stages.cuh"

namespace softfuse::sm90::wide {

// These are for the scheduler, the rows and the epilogue, which the fused kernel has too.
template <Arithmetic kArithmetic, Scores kScores_>
struct Config : StageConfig<kArithmetic, columns_for(kArithmetic)>, StoresByTma, TensorKv {
  static constexpr bool kSkipsEmptyColumns = false;
  static constexpr bool kLoadsValues = true;
  static constexpr bool kPrefetchesQueries = false;
  static constexpr Scores kScores = kScores_;
  static constexpr int kBlockKeys = wide::kBlockKeys;
  static constexpr int kRowGroups = 1;
  static constexpr bool kLists = has_lists(kScores);
  static constexpr int kBlockParts = 1;
  static SOFTFUSE_DEVICE int first_key_of(Range block) { return block.end - kBlockKeys; }

  // Of all its blocks. Under a band only the last is short, and its empty steps are left out.
  static SOFTFUSE_DEVICE int count_columns(const KeyBlocks& blocks) {
    return blocks.is_listed<kLists>() ? blocks.count * kBlockKeys : blocks.keys.size();
  }
};

// Two numbers for each quad of a warp, from the same warp of the neighbouring CTA.
struct RowExchange {
  uint4 quads[ptx::kWarpThreads / 4];
  ptx::Mbarrier full_barrier;
};

// A row's result is own x this segment's sums + earlier x those that were flushed.
struct alignas(16) RowOutcome {
  Shares shares;
  const float* earlier;
  std::byte* destination;  // Null if the row is not real
};

template <class Config>
struct SharedStorage : Stages<Config> {
  SOFTFUSE_DEVICE void init_barriers(const ClusterShape& cluster) {
    this->init_stages(cluster);
    scheduler.init(cluster.size(), kConsumerWarps + 1);
    for (auto& stages : exchanges) {
      for (RowExchange& exchange : stages) exchange.full_barrier.init(ptx::kWarpThreads / 4);
    }
  }

  tile::Scheduler<WorkTile, Config::kWorkStages> scheduler;
  // What the probabilities of a row's earlier rounds are multiplied by when each round begins.
  float rescales[kMaxRounds][kBlockRows];
  RowOutcome outcomes[Config::kIsFloat ? kBlockRows : 1];
  RowExchange exchanges[kConsumerWarps][2];
};

}  // namespace softfuse::sm90::wide
