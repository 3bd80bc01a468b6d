// A tile whose own two operands stay in shared memory. Each of two stages has one step's two
// operands, and for a tile of keys their statistics.
#pragma once

#include "arch/cuda/ptx/barrier.cuh"
#include "arch/sm80/attention_backward/dq_accum.cuh"

namespace softfuse::backward::sm80 {

template <class Config>
class ResidentTile : Walk<Config> {
 public:
  SOFTFUSE_DEVICE ResidentTile(const Params& params, const Assignment& work, std::byte* tiles)
      : Walk<Config>(params, work, tiles) {}

  SOFTFUSE_DEVICE void run() {
    const uint32_t own = hw::shared_address(this->tiles_);
    this->template load_own<kPanels>(own, 0, 0);
    this->template load_own<kPanels>(own + kOwnBytes, 1, 0);
    const uint32_t first_stage = own + Config::kFootprint.fixed_bytes - mma::kHeaderBytes;
    Stages stages{first_stage + Config::kFootprint.stage_bytes, first_stage};
    load_step(first_stage, StepCursor(this->work_));

    Sums sums = {};
    if constexpr (kHasPairs) {
      this->for_each_step(sums, [&](StepCursor step) { add_half(sums, own, stages.turn(), step); });
      this->store(sums.of[0], 1 - role(), 0);
    } else {
      this->for_each_step(sums, [&](StepCursor step) { add_step(sums, own, stages.turn(), step); });
      this->store(sums.of[0], 0, 0);
      if constexpr (Config::kIsOfKeys) this->store(sums.of[1], 1, 0);
    }
  }

 private:
  static constexpr Arithmetic kArithmetic = Config::kArithmetic;
  static constexpr int kSlabs = Config::kSlabs;
  static constexpr bool kHasPairs = Config::kShape.has_pairs;
  static constexpr int kPairs = Config::kShape.warps / 2;
  static constexpr int kHandedOver = 1;  // A named barrier
  static constexpr int kRowBytes = Config::kShape.row_bytes;
  static constexpr int kPanels = kRowBytes / kPanelRowBytes;
  static constexpr int kOwnBytes = Config::kRows * kRowBytes;
  static constexpr int kOtherBytes = Config::kBlockRows * kRowBytes;

  // For each gradient that the warp sums.
  struct Sums {
    tile::Accumulator<kRowBytes / 2> of[Config::kIsOfKeys && !kHasPairs ? 2 : 1][kSlabs];
  };

  struct Stages {
    SOFTFUSE_DEVICE Stages turn() {
      hw::wait_for_all_copies();
      __syncthreads();
      return *this = {spare, full};
    }

    uint32_t full;
    uint32_t spare;
  };

  // It has no branches, and is called after a step's first product, whose waits then hide it.
  SOFTFUSE_DEVICE void load_step(uint32_t stage, StepCursor step) const {
    this->template load_other<kPanels>(stage, 0, step, 0);
    this->template load_other<kPanels>(stage + kOtherBytes, 1, step, 0);
    if constexpr (Config::kIsOfKeys) {
      const int byte = threadIdx.x * hw::kCopyBytes;
      hw::start_copy_if(
          stage + 2 * kOtherBytes + byte,
          reinterpret_cast<const std::byte*>(this->stats_of(step)) + byte,
          !step.is_past(this->work_) & (byte < Config::kBlockRows * sizeof(RowStats)));
    }
  }

  SOFTFUSE_DEVICE void load_after(StepCursor step, Stages stages) const {
    step.advance(this->work_);
    load_step(stages.spare, step);
  }

  static SOFTFUSE_DEVICE QuerySums<Config> query_sums(uint32_t own) {
    return {own, own + 2 * kOwnBytes + Config::kShape.handover_bytes()};
  }

  template <class Gradients>
  SOFTFUSE_DEVICE void share(uint32_t own, const Gradients& gradients, int slab) const {
    if constexpr (Config::kDuty == Duty::kBoth)
      query_sums(own).put(gradients, this->warp_row_ + slab * kWarpRows);
  }

  SOFTFUSE_DEVICE void add_to_queries(uint32_t own, StepCursor step) const {
    if constexpr (Config::kDuty == Duty::kBoth) {
      const Assignment& work = this->work_;
      const int run = (work.first_other_head + step.head) * this->params_.slot_count +
                      work.first_slot + step.block;
      query_sums(own).add_to(this->params_.query_sums + int64_t{run} * (kOtherBytes / 2));
    }
  }

  SOFTFUSE_DEVICE void add_step(Sums& sums, uint32_t own, Stages stages, StepCursor step) const {
    const uint32_t stage = stages.full;
    const auto other = [&](int operand) {
      return mma::Tile<Config::kBlockRows>{stage + operand * kOtherBytes};
    };
    const auto multiply = [&](typename Config::Block(&dots)[kSlabs], int operand) {
      const mma::Tile<Config::kRows> rows{own + operand * kOwnBytes};
      mma::add_tile_product<kArithmetic, kPanels>(dots, rows.from_row(this->warp_row_),
                                                  other(operand));
    };
    const auto* stats =
        static_cast<const float*>(__cvta_shared_to_generic(stage + 2 * kOtherBytes));

    typename Config::Block dots[kSlabs] = {};
    typename Config::BlockWeights weights[kSlabs];
    multiply(dots, 0);
    load_after(step, stages);
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      weights[slab].take(dots[slab], this->patch(slab, step), this->lse(slab, stats));
    }

    typename Config::Block upstream[kSlabs] = {};
    Kept<typename Config::Given, Config::kBlockRows> gradients[kSlabs];
    multiply(upstream, 1);
    if constexpr (Config::kIsOfKeys) {
      mma::add_product<kArithmetic>(
          sums.of[1], [&](int slab) -> auto& { return weights[slab].values(); }, other(1));
    }
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      weights[slab].differentiate(upstream[slab], this->patch(slab, step),
                                  this->delta(slab, stats));
      gradients[slab].set(upstream[slab]);
      share(own, gradients[slab], slab);
    }
    mma::add_product<kArithmetic>(
        sums.of[0], [&](int slab) -> auto& { return gradients[slab]; }, other(0));
    add_to_queries(own, step);
  }

  // The operand that this warp of a pair multiplies first. It sums the other one's gradient.
  static SOFTFUSE_DEVICE int role() { return hw::warp() / kPairs; }

  SOFTFUSE_DEVICE void add_half(Sums& sums, uint32_t own, Stages stages, StepCursor step) const {
    const uint32_t stage = stages.full;
    using Other = mma::Tile<Config::kBlockRows>;
    const auto* stats =
        static_cast<const float*>(__cvta_shared_to_generic(stage + 2 * kOtherBytes));
    typename Config::Block dots[kSlabs] = {};
    const mma::Tile<Config::kRows> rows{own + role() * kOwnBytes};
    mma::add_tile_product<kArithmetic, kPanels>(dots, rows.from_row(this->warp_row_),
                                                Other{stage + role() * kOtherBytes});
    load_after(step, stages);

    // The step's barrier keeps the first warp from writing again before the second has read.
    const int pair = hw::warp() % kPairs;
    constexpr int kQuadStride = kPairs * hw::kWarpThreads * sizeof(uint4);
    uint32_t handover =
        own + 2 * kOwnBytes + (pair * hw::kWarpThreads + hw::lane()) * sizeof(uint4);
    typename Config::BlockWeights weights[kSlabs];
    Kept<typename Config::Given, Config::kBlockRows> terms[kSlabs];
    if (role() == 0) {
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) {
        weights[slab].take(dots[slab], this->patch(slab, step), this->lse(slab, stats));
        weights[slab].for_each_quad([&](uint32_t* quad) {
          hw::store_shared(handover, {quad[0], quad[1], quad[2], quad[3]});
          handover += kQuadStride;
        });
        terms[slab] = weights[slab].values();
      }
      hw::arrive_at<Config::kThreads>(kHandedOver);
    } else {
      hw::sync_at<Config::kThreads>(kHandedOver);
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) {
        weights[slab].for_each_quad([&](uint32_t* quad) {
          const uint4 words = hw::load_shared(handover);
          memcpy(quad, &words, sizeof(words));
          handover += kQuadStride;
        });
        weights[slab].differentiate(dots[slab], this->patch(slab, step), this->delta(slab, stats));
        terms[slab].set(dots[slab]);
        share(own, terms[slab], slab);
      }
    }
    mma::add_product<kArithmetic>(
        sums.of[0], [&](int slab) -> auto& { return terms[slab]; },
        Other{stage + (1 - role()) * kOtherBytes});
    add_to_queries(own, step);
  }
};

}  // namespace softfuse::backward::sm80
