// A consumer warpgroup's way through a pipeline of stages that several CTAs fill.
#pragma once

#include "arch/sm90/ptx/cluster.cuh"
#include "arch/sm90/ptx/wgmma.cuh"
#include "arch/sm90/tile/pipeline.cuh"

namespace softfuse::gemm {

// All calls are made by the whole warpgroup.
template <int kStages>
class Mainloop {
 public:
  // `fillers` is a mask of ranks in the cluster.
  SOFTFUSE_DEVICE Mainloop(tile::Pipeline<kStages>& pipeline, uint32_t fillers)
      : pipeline_(pipeline), fillers_(fillers) {}

  // Calls `start(index)` to begin each stage's MMAs, and returns with the last under way. A stage
  // is released once the next one's have begun.
  SOFTFUSE_DEVICE void stream(int stages, auto start) {
#pragma unroll 1
    for (int done = 0; done < stages; ++done) {
      start(await());
      ptx::wgmma_wait<1>();
      release(done > 0);
      hold();
    }
  }

  SOFTFUSE_DEVICE void skip(int stages) { state_.advance(stages); }

  // The parts of that, for other loops. The next stage is awaited, then held, then released.
  SOFTFUSE_DEVICE int await() {
    pipeline_.wait(state_);
    return state_.index;
  }

  SOFTFUSE_DEVICE void hold() {
    held_ = state_;
    state_.advance();
  }

  SOFTFUSE_DEVICE void release(bool is_held) {
    if (is_held && (fillers_ >> ptx::lane() & 1) != 0) {
      ptx::arrive_in_cta(pipeline_.empty_barrier(held_), ptx::lane());
    }
    __syncwarp();
  }

 private:
  tile::Pipeline<kStages>& pipeline_;
  uint32_t fillers_;
  tile::PipelineState<kStages> state_;
  tile::PipelineState<kStages> held_;
};

}  // namespace softfuse::gemm
