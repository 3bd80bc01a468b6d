// A tile whose own two operands stay in shared memory. Each of two stages has one step's two
// operands, and for a tile of keys their statistics.
#pragma once

#include "arch/cuda/attention_backward/dead_keys.cuh"
#include "arch/cuda/ptx/barrier.cuh"
#include "arch/sm80/attention_backward/dq_accum.cuh"

namespace softfuse::backward::sm80 {

template <class Config>
class ResidentTile : Walk<Config> {
 public:
  SOFTFUSE_DEVICE ResidentTile(const Params& params, const WorkTile& work, std::byte* tiles)
      : Walk<Config>(params, work, tiles) {}

  SOFTFUSE_DEVICE void run() {
    const uint32_t own = ptx::shared_address(this->tiles_);
    this->template load_own<kPanels>(own, 0, 0);
    this->template load_own<kPanels>(own + kOwnBytes, 1, 0);
    const uint32_t first_stage = own + Config::kFootprint.fixed_bytes - mma::kHeaderBytes;
    Stages stages{first_stage + Config::kFootprint.stage_bytes, first_stage};
    load_step(first_stage, StepIterator(this->work_));

    if constexpr (Config::kLists && Config::kGradientSet == GradientSet::kBoth) {
      if (this->work_.may_have_dead_keys) clear_dead_keys(own);
    }
    Sums sums = {};
    if constexpr (kHasPairs) {
      this->for_each_step(sums,
                          [&](StepIterator step) { add_half(sums, own, stages.turn(), step); });
      this->store(sums.of[0], 1 - role(), 0);
    } else {
      this->for_each_step(sums,
                          [&](StepIterator step) { add_step(sums, own, stages.turn(), step); });
      this->store(sums.of[0], 0, 0);
      if constexpr (Config::kIsOfKeys) this->store(sums.of[1], 1, 0);
    }
  }

 private:
  static constexpr Arithmetic kArithmetic = Config::kArithmetic;
  static constexpr int kMTiles = Config::kMTiles;
  static constexpr bool kHasPairs = Config::kShape.has_pairs;
  static constexpr int kPairs = Config::kShape.warps / 2;
  static constexpr int kHandedOver = 1;  // A named barrier
  static constexpr int kRowBytes = Config::kShape.row_bytes;
  static constexpr int kPanels = kRowBytes / kPanelRowBytes;
  static constexpr int kOwnBytes = Config::kRows * kRowBytes;
  static constexpr int kOtherBytes = Config::kBlockRows * kRowBytes;

  // For each gradient that the warp sums.
  struct Sums {
    tile::Accumulator<kRowBytes / 2> of[Config::kIsOfKeys && !kHasPairs ? 2 : 1][kMTiles];
  };

  struct Stages {
    SOFTFUSE_DEVICE Stages turn() {
      ptx::cp_async_wait_all();
      __syncthreads();
      return *this = {spare, full};
    }

    uint32_t full;
    uint32_t spare;
  };

  // Each thread takes the vectors that it copied.
  static SOFTFUSE_DEVICE void clear_dead_keys(uint32_t keys) {
    using Copier = typename Walk<Config>::Copier;
    ptx::cp_async_wait_all();
    clear_non_finite<typename Config::Input, Config::kRows / Copier::kPassRows * kPanels>(
        [&](int vec) {
          return Copier::template vec<Config::kRows>(keys, vec / kPanels, vec % kPanels);
        });
  }

  // It has no branches, and is called after a step's first GEMM, whose waits then hide it.
  SOFTFUSE_DEVICE void load_step(uint32_t stage, StepIterator step) const {
    this->template load_other<kPanels>(stage, 0, step, 0);
    this->template load_other<kPanels>(stage + kOtherBytes, 1, step, 0);
    if constexpr (Config::kIsOfKeys) {
      const int byte = threadIdx.x * ptx::kCopyBytes;
      ptx::cp_async_if(stage + 2 * kOtherBytes + byte,
                       reinterpret_cast<const std::byte*>(this->stats_of(step)) + byte,
                       !step.is_past(this->work_) & (byte < Config::kBlockRows * sizeof(RowStats)));
    }
  }

  SOFTFUSE_DEVICE void load_after(StepIterator step, Stages stages) const {
    step.advance(this->work_);
    load_step(stages.spare, step);
  }

  static SOFTFUSE_DEVICE DqAccum<Config> dq_accum(uint32_t own) {
    return {own, own + 2 * kOwnBytes + Config::kShape.handover_bytes()};
  }

  SOFTFUSE_DEVICE void share(uint32_t own, const auto& ds, int m_tile) const {
    if constexpr (Config::kGradientSet == GradientSet::kBoth)
      dq_accum(own).put(ds, this->warp_row_ + m_tile * kWarpRows);
  }

  SOFTFUSE_DEVICE void add_to_queries(uint32_t own, StepIterator step) const {
    if constexpr (Config::kGradientSet == GradientSet::kBoth) {
      const WorkTile& work = this->work_;
      const int run =
          (work.first_other_head + this->head_of(step)) * this->params_.query_block_count +
          this->query_block_of(step);
      dq_accum(own).add_to(this->params_.dq_accum + int64_t{run} * (kOtherBytes / 2));
    }
  }

  SOFTFUSE_DEVICE void add_step(Sums& sums, uint32_t own, Stages stages, StepIterator step) const {
    const uint32_t stage = stages.full;
    const auto other = [&](int operand) {
      return mma::Tile<Config::kBlockRows>{stage + operand * kOtherBytes};
    };
    const auto multiply = [&](typename Config::Block(&dots)[kMTiles], int operand) {
      const mma::Tile<Config::kRows> rows{own + operand * kOwnBytes};
      mma::add_tile_gemm<kArithmetic, kPanels>(dots, rows.from_row(this->warp_row_),
                                               other(operand));
    };
    const auto* stats =
        static_cast<const float*>(__cvta_shared_to_generic(stage + 2 * kOtherBytes));

    typename Config::Block dots[kMTiles] = {};
    typename Config::BlockProbs probs[kMTiles];
    multiply(dots, 0);
    load_after(step, stages);
#pragma unroll
    for (int m_tile = 0; m_tile < kMTiles; ++m_tile) {
      probs[m_tile].prepare(this->warp_tile(m_tile, step));
      probs[m_tile].take(dots[m_tile], this->warp_tile(m_tile, step), this->lse(m_tile, stats));
    }
    typename Config::Block dp[kMTiles] = {};
    Packed<typename Config::Input, Config::kBlockRows> ds[kMTiles];
    multiply(dp, 1);
    if constexpr (Config::kIsOfKeys) {
      Packed<typename Config::Input, Config::kBlockRows> kept[kMTiles];
#pragma unroll
      for (int m_tile = 0; m_tile < kMTiles; ++m_tile)
        kept[m_tile] = probs[m_tile].after_dropout(this->warp_tile(m_tile, step));
      mma::add_gemm<kArithmetic>(
          sums.of[1], [&](int m_tile) -> auto& { return kept[m_tile]; }, other(1));
    }
#pragma unroll
    for (int m_tile = 0; m_tile < kMTiles; ++m_tile) {
      probs[m_tile].differentiate(dp[m_tile], this->warp_tile(m_tile, step),
                                  this->delta(m_tile, stats));
      ds[m_tile].set(dp[m_tile]);
      share(own, ds[m_tile], m_tile);
    }
    mma::add_gemm<kArithmetic>(
        sums.of[0], [&](int m_tile) -> auto& { return ds[m_tile]; }, other(0));
    add_to_queries(own, step);
  }

  // The operand that this warp of a pair multiplies first. It sums the other one's gradient.
  static SOFTFUSE_DEVICE int role() { return ptx::warp() / kPairs; }

  SOFTFUSE_DEVICE void add_half(Sums& sums, uint32_t own, Stages stages, StepIterator step) const {
    const uint32_t stage = stages.full;
    using Other = mma::Tile<Config::kBlockRows>;
    const auto* stats =
        static_cast<const float*>(__cvta_shared_to_generic(stage + 2 * kOtherBytes));
    typename Config::Block dots[kMTiles] = {};
    const mma::Tile<Config::kRows> rows{own + role() * kOwnBytes};
    mma::add_tile_gemm<kArithmetic, kPanels>(dots, rows.from_row(this->warp_row_),
                                             Other{stage + role() * kOtherBytes});
    load_after(step, stages);

    // The step's barrier keeps the first warp from writing again before the second has read.
    const int pair = ptx::warp() % kPairs;
    constexpr int kQuadStride = kPairs * ptx::kWarpThreads * sizeof(uint4);
    uint32_t handover =
        own + 2 * kOwnBytes + (pair * ptx::kWarpThreads + ptx::lane()) * sizeof(uint4);
    typename Config::BlockProbs probs[kMTiles];
    Packed<typename Config::Input, Config::kBlockRows> terms[kMTiles];
#pragma unroll
    for (int m_tile = 0; m_tile < kMTiles; ++m_tile)
      probs[m_tile].prepare(this->warp_tile(m_tile, step));
    if (role() == 0) {
#pragma unroll
      for (int m_tile = 0; m_tile < kMTiles; ++m_tile) {
        probs[m_tile].take(dots[m_tile], this->warp_tile(m_tile, step), this->lse(m_tile, stats));
        probs[m_tile].for_each_quad([&](uint32_t* quad) {
          ptx::store_shared(handover, {quad[0], quad[1], quad[2], quad[3]});
          handover += kQuadStride;
        });
        terms[m_tile] = probs[m_tile].after_dropout(this->warp_tile(m_tile, step));
      }
      ptx::bar_arrive<Config::kThreads>(kHandedOver);
    } else {
      ptx::bar_sync<Config::kThreads>(kHandedOver);
#pragma unroll
      for (int m_tile = 0; m_tile < kMTiles; ++m_tile) {
        probs[m_tile].for_each_quad([&](uint32_t* quad) {
          const uint4 words = ptx::load_shared(handover);
          memcpy(quad, &words, sizeof(words));
          handover += kQuadStride;
        });
        probs[m_tile].differentiate(dots[m_tile], this->warp_tile(m_tile, step),
                                    this->delta(m_tile, stats));
        terms[m_tile].set(dots[m_tile]);
        share(own, terms[m_tile], m_tile);
      }
    }
    mma::add_gemm<kArithmetic>(
        sums.of[0], [&](int m_tile) -> auto& { return terms[m_tile]; },
        Other{stage + (1 - role()) * kOtherBytes});
    add_to_queries(own, step);
  }
};

}  // namespace softfuse::backward::sm80
