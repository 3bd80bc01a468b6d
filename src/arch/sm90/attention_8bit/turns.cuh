// Ping-pong for the unit that takes exponentials. Warps that share a scheduler share that unit too.
// Left alone they fall into step, queue for it together, and then all leave it idle.
//
// ptxas moves arithmetic across any barrier. So a turn's first instructions depend on a load after
// its start, and its end depends on their results.
#pragma once

#include "arch/cuda/ptx/copy.cuh"
#include "arch/sm90/ptx/mbarrier.cuh"

namespace softfuse::sm90::eight_bit {

// It lives in shared memory. `warp` counts among the consumers'.
template <int kWarps>
class Turns {
 public:
  SOFTFUSE_DEVICE void init() {
    for (ptx::Mbarrier& barrier : of_warp_) barrier.init(1);
    zeros_ = {};
  }

  // Returns zeros, for the exponents to depend on.
  SOFTFUSE_DEVICE float2 take(int warp, uint32_t& phase) {
    of_warp_[warp].wait(phase);
    phase ^= 1;
    return ptx::load_shared_pair(&zeros_);
  }

  // Once this sum of exponentials is known. It is never negative, but ptxas cannot tell. One warp
  // cannot keep the unit busy, so it passes when it is half done.
  SOFTFUSE_DEVICE void pass(int warp, bool has_turn, float sum) {
    const int next = warp + ptx::kWarpgroupWarps;
    of_warp_[next < kWarps ? next : next - kWarps].arrive_if(ptx::elect_one() & has_turn &
                                                             !(sum < 0));
  }

 private:
  ptx::Mbarrier of_warp_[kWarps];
  float2 zeros_;
};

}  // namespace softfuse::sm90::eight_bit
