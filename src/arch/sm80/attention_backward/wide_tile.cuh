// A tile of wide or float32 rows. It walks its steps once for each part of a gradient's columns.
// A step's items are the slices of both sides' operands, and then that part of the other side's.
#pragma once

#include "arch/sm80/attention_backward/walk.cuh"
#include "arch/sm80/tile/wide_gemm.cuh"

namespace softfuse::backward::sm80 {

template <class Config>
class WideTile : Walk<Config> {
 public:
  SOFTFUSE_DEVICE WideTile(const Params& params, const WorkTile& work, std::byte* tiles)
      : Walk<Config>(params, work, tiles) {}

  SOFTFUSE_DEVICE void run() {
#pragma unroll 1
    for (int operand = 0; operand < (Config::kIsOfKeys ? 2 : 1); ++operand) {
#pragma unroll 1
      for (int byte = 0; byte < this->row_bytes(operand); byte += mma::kPartBytes) {
        sum_part(operand, byte);
        __syncthreads();
      }
    }
  }

 private:
  static constexpr Arithmetic kArithmetic = Config::kArithmetic;
  static constexpr int kOtherBytes = Config::kBlockRows * mma::kSliceBytes;
  static_assert(Config::kMTiles == 1);
  using Input = typename Config::Input;
  using Other = mma::Tile<Config::kBlockRows>;

  struct Sums {
    tile::Accumulator<mma::kPartBytes / sizeof(Input)> m_tiles[1];
  };

  SOFTFUSE_DEVICE int slices(int operand) const {
    return ceil_div(this->row_bytes(operand), mma::kSliceBytes);
  }

  // dV needs P alone, and dQ and dK need dP too.
  SOFTFUSE_DEVICE void sum_part(int operand, int first_byte) {
    StepIterator loading(this->work_);
    int item = 0;
    const auto load = [&](uint32_t stage) {
      if (loading.is_past(this->work_)) return;
      if (item == slices(0) + (operand == 0 ? slices(1) : 0)) {
        this->template load_other<mma::kPartPanels>(stage, operand, loading, first_byte);
        loading.advance(this->work_);
        item = 0;
        return;
      }
      const int factor = item < slices(0) ? 0 : 1;
      const int byte = (item++ - factor * slices(0)) * mma::kSliceBytes;
      this->template load_other<mma::kSlicePanels>(stage, factor, loading, byte);
      this->template load_own<mma::kSlicePanels>(stage + kOtherBytes, factor, byte);
    };
    mma::Pipeline<Config::kFootprint.stage_bytes> pipeline(ptx::shared_address(this->tiles_),
                                                           this->params_.stages, load);
    const auto multiply = [&](typename Config::Block(&dots)[1], int factor) {
#pragma unroll 1
      for (int rest = this->row_bytes(factor); rest > 0; rest -= mma::kSliceBytes) {
        const uint32_t stage = pipeline.take(load);
        const mma::Tile<Config::kRows> own{stage + kOtherBytes};
        mma::add_slice_gemm<kArithmetic, Config::kIsOfKeys>(dots, own.from_row(this->warp_row_),
                                                            Other{stage}, rest);
      }
    };

    Sums sums = {};
    this->for_each_step(sums, [&](StepIterator step) {
      const float* stats = Config::kIsOfKeys ? this->stats_of(step) : nullptr;
      if (Config::kIsOfKeys) ptx::prefetch(stats + ptx::lane() * 2 * Config::kBlockRows / 32);
      typename Config::Block dots[1] = {};
      typename Config::BlockProbs probs;
      multiply(dots, 0);
      probs.prepare(this->warp_tile(0, step));
      probs.take(dots[0], this->warp_tile(0, step), this->lse(0, stats));
      Packed<Input, Config::kBlockRows> terms = probs.after_dropout(this->warp_tile(0, step));
      if (operand == 0) {
        typename Config::Block dp[1] = {};
        multiply(dp, 1);
        probs.differentiate(dp[0], this->warp_tile(0, step), this->delta(0, stats),
                            /*counts=*/first_byte == 0);
        terms.set(dp[0]);
      }
      mma::add_part_gemm<kArithmetic>(
          sums.m_tiles, [held = &terms](int /*m_tile*/) -> auto& { return *held; },
          Other{pipeline.take(load)}, this->row_bytes(operand) - first_byte);
    });
    this->store(sums.m_tiles, operand, first_byte / sizeof(Input));
  }
};

}  // namespace softfuse::backward::sm80
