// A value warpgroup: P V for half of the columns of a tile, and their epilogue.
#pragma once

#include "arch/cuda/attention/epilogue.cuh"
#include "arch/sm90/attention_mla/widener.cuh"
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
      widen_block();
      Accum accum{};
#pragma unroll 1
      for (int left = ptx::uniform(work.blocks.count); left > 0; --left) add_block(accum, left > 1);
      const cuda::WarpRows<Config> rows(params_, work,
                                        ptx::opaque(warp_) % ptx::kWarpgroupWarps * kWarpRows);
      typename Config::Staging staging;
      cuda::Epilogue<Config>(rows, part())
          .store(accum, shared_.states[shared_.scheduler.stage_of(work)][thread() / 4], staging);
    });
  }

 private:
  using Accum = tile::Accumulator<Config::kOwnColumns>;

  SOFTFUSE_DEVICE int part() const { return warp_ / ptx::kWarpgroupWarps; }
  SOFTFUSE_DEVICE int thread() const { return ptx::opaque(threadIdx.x) % ptx::kWarpgroupThreads; }

  SOFTFUSE_DEVICE void widen_block() const {
    if constexpr (Config::kIsNarrow) Widener<Config>(params_, shared_, keys_, warp_).run();
  }

  // The first part's GEMMs go first, so that its stage is free sooner.
  static SOFTFUSE_DEVICE void meet_other_part() {
    ptx::bar_sync<kValueWarps * ptx::kWarpThreads>(2);
  }

  SOFTFUSE_DEVICE void add_block(Accum& accum, bool has_next) {
    const KeyRing ring = keys_;
    const auto probs = ring.rotary();
    keys_.advance();
    // Not during P V, which leaves shared memory no bandwidth for it.
    if (has_next) widen_block();

    // The score warps have seen the keys arrive.
    shared_.has_probs[probs.index].wait(probs.phase);
    shared_.key_pipeline.release(ring.latents(kValueParts - 1 - part()));
    __syncwarp();
    const float2 factors = shared_.factors[probs.index][thread() / 4];
    if (__any_sync(ptx::kAllLanes, (factors.x != 1) | (factors.y != 1)))
      accum.update(
          [&](float sum, int row, int) { return sum * (row == 0 ? factors.x : factors.y); });

    // For the score warps, who would wait long for their writes to land.
    ptx::fence_proxy_async();
    if (part() == 1) meet_other_part();
    tile::prepare(accum);
#pragma unroll
    for (int group = 0; group < kSliceGroups; ++group) {
      tile::start_gemm(reinterpret_cast<tile::Accumulator<kGroupColumns>*>(&accum)[group],
                       shared_.keys.rotary[probs.index],
                       shared_.keys.latents[ring.latents(part()).index][group], true);
    }
    if (part() == 0) meet_other_part();
    tile::finish<0>(accum);
    shared_.key_pipeline.release(ring.latents(part()));
    shared_.key_pipeline.release(ring[kRotary]);
    __syncwarp();
  }

  const ForwardParams& params_;
  SharedStorage<Config>& shared_;
  int warp_;
  KeyRing keys_;
};

}  // namespace softfuse::sm90::mla
