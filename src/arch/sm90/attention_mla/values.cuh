// A value warpgroup: P V for half of the columns of a tile, and their epilogue.
#pragma once

#include "arch/cuda/attention/epilogue.cuh"
#include "arch/sm90/attention_mla/config.cuh"
#include "arch/sm90/tile/gemm.cuh"

namespace softfuse::sm90::mla {

template <class Config>
class ValueConsumer {
 public:
  // `warp` counts among the value warps.
  SOFTFUSE_DEVICE ValueConsumer(const ForwardParams& params, SharedStorage<Config>& shared,
                                int warp)
      : params_(params), shared_(shared), warp_(warp) {}

  SOFTFUSE_DEVICE void run() {
    shared_.scheduler.for_each_work([&](const WorkTile& work) {
      Accum accum{};
#pragma unroll 1
      for (int left = ptx::uniform(work.blocks.count); left > 0; --left) add_block(accum);
      const cuda::WarpRows<Config> rows(params_, work,
                                        ptx::opaque(warp_) % ptx::kWarpgroupWarps * kWarpRows);
      typename Config::Staging staging;
      cuda::Epilogue<Config>(rows, part())
          .store(accum, shared_.states[shared_.scheduler.stage_of(work)][thread() / 4], staging);
    });
  }

 private:
  using Accum = tile::Accumulator<Config::kOwnColumns>;
  // ptxas wants one instruction's registers to fit a thread's share at the launch, which is 128.
  static constexpr int kGemmColumns = Config::kOwnColumns / 2;

  SOFTFUSE_DEVICE int part() const { return warp_ / ptx::kWarpgroupWarps; }
  SOFTFUSE_DEVICE int thread() const { return ptx::opaque(threadIdx.x) % ptx::kWarpgroupThreads; }

  SOFTFUSE_DEVICE void add_block(Accum& accum) {
    shared_.key_pipeline.wait(keys_);
    shared_.probs_pipeline.wait(probs_);
    const int own = thread();
    const uint4 first = shared_.probs.fragments[0][own];
    const uint4 second = shared_.probs.fragments[1][own];
    const float2 factors = shared_.probs.factors[own / 4];
    const tile::Operand<typename Config::Element, Config::kBlockKeys> probs{
        {first.x, first.y, first.z, first.w, second.x, second.y, second.z, second.w}};
    if (__any_sync(ptx::kAllLanes, (factors.x != 1) | (factors.y != 1)))
      accum.update(
          [&](float sum, int row, int) { return sum * (row == 0 ? factors.x : factors.y); });

    tile::prepare(accum);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      tile::start_gemm(reinterpret_cast<tile::Accumulator<kGemmColumns>*>(&accum)[half], probs,
                       shared_.keys[keys_.index].template part<kGemmColumns>(2 * part() + half),
                       true);
    }
    // Only now, or this could overtake the loads.
    shared_.probs_pipeline.release_and_advance(probs_);
    tile::finish<0>(accum);
    shared_.key_pipeline.release_and_advance(keys_);
  }

  const ForwardParams& params_;
  SharedStorage<Config>& shared_;
  int warp_;
  tile::PipelineState<Config::kRow.key_stages> keys_;
  tile::PipelineState<1> probs_;
};

}  // namespace softfuse::sm90::mla
