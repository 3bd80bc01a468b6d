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
      : params_(params), shared_(shared), warp_(warp) {}

  SOFTFUSE_DEVICE void run() {
    Scheduler::State state;
    for (int owner = 0;; owner ^= 1) {
      const Work work = take_work(shared_.scheduler, state);
      if (work.is_end()) break;
      if (Config::kIsPingPong && owner != warpgroup_) {
        loop_.skip(work.steps);
      } else {
        compute(work);
      }
    }
    shared_.staging[warp_].wait_until_sent();
  }

 private:
  static constexpr int kPlaneGemms = 6;

  using MTiles = tile::Accumulator<Config::kColumns>[Config::kMTiles];

  SOFTFUSE_DEVICE int first_m_tile() const { return Config::kIsPingPong ? 0 : warpgroup_; }

  SOFTFUSE_DEVICE void compute(const Work& work) {
    MTiles m_tiles = {};
    if constexpr (Config::kHasPlanes) {
#pragma unroll 1
      for (int step = 0; step < work.steps; ++step) {
        MTiles part = {};
        multiply(part, kPlaneGemms);
        m_tiles[0].add(part[0]);
      }
    } else {
      multiply(m_tiles, work.steps);
    }
    const GemmTile own = params_.pair.part_of(work.tile, ptx::rank_in_pair(), Config::kColumns);
    if (own.column >= params_.shape.columns) return;
#pragma unroll
    for (int m_tile = 0; m_tile < Config::kMTiles; ++m_tile) {
      GemmTile place = own;
      place.row += (first_m_tile() + m_tile) * kMTileRows +
                   ptx::opaque(warp_) % ptx::kWarpgroupWarps * kWarpRows;
      params_.epilogue.template finish<Config>(m_tiles[m_tile], place, shared_.staging[warp_]);
      __syncwarp();
    }
  }

  SOFTFUSE_DEVICE void multiply(MTiles& m_tiles, int stages) {
    fence_operand(m_tiles);
    if (Config::kIsPingPong) ping_pong_.take();
    loop_.stream(stages, [&](int index) { start_stage(m_tiles, index); });
    if (Config::kIsPingPong) ping_pong_.pass();
    ptx::wgmma_wait<0>();
    fence_operand(m_tiles);
    loop_.release(stages > 0);
  }

  SOFTFUSE_DEVICE void start_stage(MTiles& m_tiles, int index) {
    using Wgmma = ptx::Wgmma<typename Config::Element, Config::kColumns, Config::kTransposesRight,
                             Config::kTransposesLeft>;
    const auto& stage = shared_.stages[index];
    const auto left = stage.left[first_m_tile()].operand();
    const auto right = stage.right.operand();
    ptx::wgmma_fence();
#pragma unroll
    for (int k = 0; k < kStepDepth; k += ptx::kMmaDepth) {
#pragma unroll
      for (int m_tile = 0; m_tile < Config::kMTiles; ++m_tile) {
        Wgmma::issue(m_tiles[m_tile].values,
                     (Config::kTransposesLeft ? left.rows_from(k) : left.columns_from(k)) +
                         m_tile * sizeof(stage.left[0]),
                     Config::kTransposesRight ? right.rows_from(k) : right.columns_from(k), true);
      }
    }
    ptx::wgmma_commit();
  }

  static SOFTFUSE_DEVICE void fence_operand(MTiles& m_tiles) {
#pragma unroll
    for (auto& m_tile : m_tiles) ptx::fence_operand(m_tile.values);
  }

  const Params<Epilogue>& params_;
  SharedStorage<Config>& shared_;
  int warp_;
  int warpgroup_ = warp_ / ptx::kWarpgroupWarps;
  tile::PingPong<2> ping_pong_{warpgroup_};
  Mainloop<Config::kStages> loop_{shared_.pipeline, ptx::kBothCtas};
};

}  // namespace softfuse::gemm
