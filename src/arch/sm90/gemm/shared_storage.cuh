// A CTA's shared memory. Both CTAs of a pair fill each stage, so both must have released it.
//
//   pipeline  filled by                     released by
//   work      the first CTA's scheduler     every producer and consumer warp, in the first CTA
//   stages    the producers, through TMA    the consumer warps that read it, in both CTAs
#pragma once

#include "arch/cuda/ptx/copy.cuh"
#include "arch/sm90/gemm/config.h"
#include "arch/sm90/tile/scheduler.cuh"
#include "arch/sm90/tile/store.cuh"

namespace softfuse::gemm {

inline constexpr int kConsumerWarps = 2 * ptx::kWarpgroupWarps;

struct alignas(16) Work {
  SOFTFUSE_DEVICE bool is_end() const { return steps < 0; }

  GemmTile tile;
  int steps;
};

using Scheduler = tile::Scheduler<Work, 2>;

// By a whole warp, which keeps the work in uniform registers and so frees its stage at once.
SOFTFUSE_DEVICE Work take_work(Scheduler& scheduler, Scheduler::State& state) {
  const auto work = bits_as<Work>(ptx::load_shared(ptx::shared_address(&scheduler.wait(state))));
  // An arrival can overtake a load that is queued behind stores, unless it depends on that load.
  if (!work.is_end()) scheduler.release(state);
  state.advance();
  return {
      {ptx::uniform(work.tile.row), ptx::uniform(work.tile.column), ptx::uniform(work.tile.split)},
      ptx::uniform(work.steps)};
}

template <class Config>
struct SharedStorage {
  using Element = typename Config::Element;
  using Right = std::conditional_t<Config::kTransposesRight,
                                   tile::SharedTile<Element, kStepDepth, Config::kLoadedColumns>,
                                   tile::SharedTile<Element, Config::kColumns, kStepDepth>>;
  struct Stage {
    tile::SharedTile<Element, kMTileRows, kStepDepth> left[kCtaRows / kMTileRows];
    Right right;
  };

  SOFTFUSE_DEVICE void init_barriers() {
    pipeline.init(ptx::kPairCtas * kConsumerWarps / Config::kMTiles);
    scheduler.init(ptx::kPairCtas, kConsumerWarps + 1);
    ptx::fence_mbarrier_init();
  }

  Stage stages[Config::kStages];
  tile::TmaStaging<Element, kPanelColumns> staging[kConsumerWarps];
  tile::Pipeline<Config::kStages> pipeline;
  Scheduler scheduler;
};

}  // namespace softfuse::gemm
