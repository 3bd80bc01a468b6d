// A consumer warp's keys of the 16-bit bias that the producer brings for each step.
#pragma once

#include "arch/cuda/tile/fragment.cuh"
#include "arch/sm90/attention_backward/shared_storage.cuh"
#include "arch/sm90/bias_box.h"

namespace softfuse::backward::fused {

// All calls are made by the whole warp. `warp` counts among the consumers' warps.
template <class Config>
class StepBias {
 public:
  using State = tile::PipelineState<max(Config::kShape.bias_stages, 1)>;

  // Its rows are queries, so it is transposed on its way.
  SOFTFUSE_DEVICE void load(const Params& params, SharedStorage<Config>& shared, int warp,
                            State state) {
    const int lane = ptx::opaque(ptx::lane());
    const int row_step =
        sm90::BiasBox(params.problem.modifier.bias, 1, Config::kQueries).queries > 1;
    const uint32_t first = shared.bias[state.index].address() +
                           swizzled_offset(Config::kQueries, (lane / 16 * 8 + lane % 8) * row_step,
                                           (warp * kWarpRows + (lane & 8)) * 2);
    shared.bias_pipelines[warp / ptx::kWarpgroupWarps].wait(state);
#pragma unroll
    for (int i = 0; i < kPairs; i += 4)
      ptx::ldmatrix_trans(pairs_ + i, first + 4 * i * kPanelRowBytes * row_step);
  }

  // Turns dot products into scores.
  SOFTFUSE_DEVICE void add_to(tile::Accumulator<Config::kQueries>& dots,
                              const ScoreModifier& modifier) const {
    const auto add = [&](auto type) {
#pragma unroll
      for (int i = 0; i < 2 * kPairs; ++i) {
        dots.values[i] =
            fmaf(dots.values[i], modifier.scale, ptx::unpack<decltype(type)>(pairs_[i / 2], i % 2));
      }
    };
    modifier.bias.dtype == DType::kBFloat16 ? add(BFloat16{}) : add(Float16{});
  }

 private:
  static constexpr int kPairs = Config::kQueries / 4;

  uint32_t pairs_[kPairs];
};

}  // namespace softfuse::backward::fused
