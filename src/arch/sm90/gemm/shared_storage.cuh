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

inline constexpr int kConsumerWarps = 2 * hw::kWarpgroupWarps;

struct Job {
  SOFTFUSE_DEVICE bool is_end() const { return steps < 0; }

  ProductTile tile;
  int steps;
};

class JobRing {
 public:
  using Place = tile::Cursor<2>;

  SOFTFUSE_DEVICE void init() { ring_.init(hw::kPairBlocks * (kConsumerWarps + 1)); }

  // Both by a whole warp.
  SOFTFUSE_DEVICE void give(Place& place, Job job) {
    hw::Barrier& filled = ring_.claim(place);
    if (hw::lane() < hw::kPairBlocks) {
      hw::send_to_block(bits_as<uint4>(job), slots_[place.slot], filled, hw::lane());
    }
    __syncwarp();
    place.advance();
  }

  SOFTFUSE_DEVICE Job take(Place& place) {
    ring_.wait(place);
    const auto job = bits_as<Job>(hw::load_shared(hw::shared_address(&slots_[place.slot])));
    // An arrival can overtake a load that is queued behind stores, unless it depends on that load.
    if (!job.is_end() && hw::elect_lane()) hw::arrive_in_block(ring_.emptied(place), 0);
    __syncwarp();
    place.advance();
    return {{hw::uniform(job.tile.row), hw::uniform(job.tile.column), hw::uniform(job.tile.split)},
            hw::uniform(job.steps)};
  }

 private:
  uint4 slots_[2];
  tile::Ring<2> ring_;
};

template <class Config>
struct SharedStorage {
  using Element = typename Config::Element;
  using Right = std::conditional_t<Config::kTransposesRight,
                                   tile::SharedTile<Element, kStepDepth, Config::kLoadedColumns>,
                                   tile::SharedTile<Element, Config::kColumns, kStepDepth>>;
  struct Stage {
    tile::SharedTile<Element, kSlabRows, kStepDepth> left[kBlockRows / kSlabRows];
    Right right;
  };

  SOFTFUSE_DEVICE void init_barriers() {
    ring.init(hw::kPairBlocks * kConsumerWarps / Config::kSlabs);
    jobs.init();
    wants_job.init(1);
    hw::publish_barriers();
  }

  Stage stages[Config::kStages];
  tile::TmaStaging<Element, kPanelColumns> staging[kConsumerWarps];
  tile::Ring<Config::kStages> ring;
  JobRing jobs;
  hw::Barrier wants_job;  // The loader is near the end of its tile.
};

}  // namespace softfuse::gemm
