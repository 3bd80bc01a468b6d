// A block's shared memory. Both blocks of a pair fill each stage, so both must have released it.
//
//   ring      filled by                        released by
//   jobs      the first block's scheduler      every loader and consumer warp, in the first block
//   stages    the loaders, through TMA         the consumer warps that read it, in both blocks
#pragma once

#include <cstdint>
#include <type_traits>

#include "arch/cuda/ptx/copy.cuh"
#include "arch/sm90/gemm/config.h"
#include "arch/sm90/ptx/cluster.cuh"
#include "arch/sm90/tile/pipeline.cuh"
#include "arch/sm90/tile/store.cuh"

namespace softfuse::gemm {

inline constexpr int kConsumerWarps = 2 * ptx::kWarpgroupWarps;

struct Work {
  SOFTFUSE_DEVICE bool is_end() const { return steps < 0; }

  GemmTile tile;
  int steps;
};

class WorkPipeline {
 public:
  using State = tile::PipelineState<2>;

  SOFTFUSE_DEVICE void init() { pipeline_.init(ptx::kPairCtas * (kConsumerWarps + 1)); }

  // Both by a whole warp.
  SOFTFUSE_DEVICE void give(State& state, Work work) {
    ptx::Mbarrier& full_barrier = pipeline_.acquire(state);
    if (ptx::lane() < ptx::kPairCtas) {
      ptx::send_to_cta(bits_as<uint4>(work), stages_[state.index], full_barrier, ptx::lane());
    }
    __syncwarp();
    state.advance();
  }

  SOFTFUSE_DEVICE Work take(State& state) {
    pipeline_.wait(state);
    const auto work = bits_as<Work>(ptx::load_shared(ptx::shared_address(&stages_[state.index])));
    // An arrival can overtake a load that is queued behind stores, unless it depends on that load.
    if (!work.is_end() && ptx::elect_one()) ptx::arrive_in_cta(pipeline_.empty_barrier(state), 0);
    __syncwarp();
    state.advance();
    return {{ptx::uniform(work.tile.row), ptx::uniform(work.tile.column),
             ptx::uniform(work.tile.split)},
            ptx::uniform(work.steps)};
  }

 private:
  uint4 stages_[2];
  tile::Pipeline<2> pipeline_;
};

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
    work_queue.init();
    wants_work.init(1);
    ptx::fence_mbarrier_init();
  }

  Stage stages[Config::kStages];
  tile::TmaStaging<Element, kPanelColumns> staging[kConsumerWarps];
  tile::Pipeline<Config::kStages> pipeline;
  WorkPipeline work_queue;
  ptx::Mbarrier wants_work;  // The loader is near the end of its tile.
};

}  // namespace softfuse::gemm
