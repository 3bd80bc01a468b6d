// A warpgroup that multiplies, and hands each warp's rows of the result to the epilogue.
#pragma once

#include "cuda/gemm/shared_storage.cuh"
#include "cuda/tile/product.cuh"

namespace softfuse::gemm {

template <class Config, class Epilogue>
class Consumer {
 public:
  SOFTFUSE_DEVICE Consumer(const Params<Epilogue>& params, SharedStorage<Config>& shared, int warp)
      : params_(params),
        shared_(shared),
        warp_(warp),
        warpgroup_(warp / hw::kWarpgroupWarps),
        turns_(warpgroup_) {}

  SOFTFUSE_DEVICE void run() {
    JobRing::Place place;
    for (int owner = 0;; owner ^= 1) {
      const Job job = shared_.jobs.take(place);
      if (job.is_end()) break;
      if (Config::kTakesTurns && owner != warpgroup_) {
        place_.advance(job.steps);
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
#pragma unroll
        for (int i = 0; i < part[0].kCount; ++i) slabs[0].values[i] += part[0].values[i];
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

  // A stage is released once the next one's products are under way.
  SOFTFUSE_DEVICE void multiply(Slabs& slabs, int stages) {
    auto previous = place_;
    pin(slabs);
    if (Config::kTakesTurns) turns_.take();
#pragma unroll 1
    for (int done = 0; done < stages; ++done) {
      shared_.ring.wait(place_);
      start_stage(slabs);
      hw::wait_for_products<1>();
      release(previous, done > 0);
      previous = place_;
      place_.advance();
    }
    if (Config::kTakesTurns) turns_.pass();
    hw::wait_for_products<0>();
    pin(slabs);
    release(previous, stages > 0);
  }

  SOFTFUSE_DEVICE void start_stage(Slabs& slabs) {
    using Wgmma = hw::Wgmma<typename Config::Element, Config::kColumns, Config::kTransposesRight,
                            Config::kTransposesLeft>;
    const auto& stage = shared_.stages[place_.slot];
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

  SOFTFUSE_DEVICE void release(tile::Cursor<Config::kStages> place, bool is_used) {
    if (is_used && hw::lane() < hw::kPairBlocks) {
      hw::arrive_in_block(shared_.ring.emptied(place), hw::lane());
    }
    __syncwarp();
  }

  const Params<Epilogue>& params_;
  SharedStorage<Config>& shared_;
  int warp_;
  int warpgroup_;
  tile::Turns<2> turns_;
  tile::Cursor<Config::kStages> place_;
};

}  // namespace softfuse::gemm
