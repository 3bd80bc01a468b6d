// A warpgroup that multiplies, and hands each warp's rows of the result to the epilogue.
#pragma once

#include "arch/sm90/gemm/mainloop.cuh"
#include "arch/sm90/gemm/shared_storage.cuh"
#include "arch/sm90/tile/gemm.cuh"

namespace softfuse::gemm {

template <class Config, class Epilogue>
class Consumer {
 public:
  SOFTFUSE_DEVICE Consumer(const Params<Epilogue>& params, SharedStorage<Config>& shared, int warp)
      : params_(params),
        shared_(shared),
        warp_(warp),
        warpgroup_(warp / hw::kWarpgroupWarps),
        turns_(warpgroup_),
        loop_(shared.ring, hw::kBothBlocks) {}

  SOFTFUSE_DEVICE void run() {
    JobRing::Place place;
    for (int owner = 0;; owner ^= 1) {
      const Job job = shared_.jobs.take(place);
      if (job.is_end()) break;
      if (Config::kTakesTurns && owner != warpgroup_) {
        loop_.skip(job.steps);
      } else {
        work(job);
      }
    }
    shared_.staging[warp_].wait_until_sent();
  }

 private:
  static constexpr int kPlaneProducts = 6;

  using Slabs = tile::Accumulator<Config::kColumns>[Config::kSlabs];

  SOFTFUSE_DEVICE int first_slab() const { return Config::kTakesTurns ? 0 : warpgroup_; }

  SOFTFUSE_DEVICE void work(const Job& job) {
    Slabs slabs = {};
    if constexpr (Config::kHasPlanes) {
#pragma unroll 1
      for (int step = 0; step < job.steps; ++step) {
        Slabs part = {};
        multiply(part, kPlaneProducts);
        slabs[0].add(part[0]);
      }
    } else {
      multiply(slabs, job.steps);
    }
#pragma unroll
    for (int slab = 0; slab < Config::kSlabs; ++slab) {
      ProductTile place = job.tile;
      place.row += hw::rank_in_pair() * kBlockRows + (first_slab() + slab) * kSlabRows +
                   warp_ % hw::kWarpgroupWarps * kWarpRows;
      params_.epilogue.template finish<Config>(slabs[slab], place, shared_.staging[warp_]);
      __syncwarp();
    }
  }

  SOFTFUSE_DEVICE void multiply(Slabs& slabs, int stages) {
    pin(slabs);
    if (Config::kTakesTurns) turns_.take();
    loop_.stream(stages, [&](int slot) { start_stage(slabs, slot); });
    if (Config::kTakesTurns) turns_.pass();
    hw::wait_for_products<0>();
    pin(slabs);
    loop_.release(stages > 0);
  }

  SOFTFUSE_DEVICE void start_stage(Slabs& slabs, int slot) {
    using Wgmma = hw::Wgmma<typename Config::Element, Config::kColumns, Config::kTransposesRight,
                            Config::kTransposesLeft>;
    const auto& stage = shared_.stages[slot];
    const auto left = stage.left[first_slab()].operand();
    const auto right = stage.right.operand();
    hw::begin_products();
#pragma unroll
    for (int k = 0; k < kStepDepth; k += hw::kMmaDepth) {
#pragma unroll
      for (int slab = 0; slab < Config::kSlabs; ++slab) {
        Wgmma::issue(slabs[slab].values,
                     (Config::kTransposesLeft ? left.rows_from(k) : left.columns_from(k)) +
                         slab * sizeof(stage.left[0]),
                     Config::kTransposesRight ? right.rows_from(k) : right.columns_from(k), true);
      }
    }
    hw::commit_products();
  }

  static SOFTFUSE_DEVICE void pin(Slabs& slabs) {
#pragma unroll
    for (auto& slab : slabs) hw::pin(slab.values);
  }

  const Params<Epilogue>& params_;
  SharedStorage<Config>& shared_;
  int warp_;
  int warpgroup_;
  tile::Turns<2> turns_;
  Mainloop<Config::kStages> loop_;
};

}  // namespace softfuse::gemm
