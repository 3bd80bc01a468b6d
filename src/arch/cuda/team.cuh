// Runs a step that is written for a team (base/team.h) on warps or on threads.
#pragma once

#include <cstdint>
#include <type_traits>

#include "arch/cuda/launch.cuh"
#include "arch/cuda/ptx/barrier.cuh"
#include "arch/cuda/ptx/copy.cuh"
#include "base/team.h"

namespace softfuse::cuda {

// Neighbours in a warp. It says __host__ too, since the steps do. Only the device's version is ever
// called.
template <int kCount>
struct Lanes {
  static constexpr int kLanes = kCount;

#ifdef __CUDA_ARCH__
  SOFTFUSE_INLINE static int lane() { return threadIdx.x % kLanes; }
  SOFTFUSE_INLINE static uint32_t members() {
    return hw::kAllLanes >> (hw::kWarpThreads - kLanes) << (hw::lane() - lane());
  }

  SOFTFUSE_INLINE static int rank(bool is_counted) {
    return __popc(__ballot_sync(members(), is_counted) & members() & (1U << hw::lane()) - 1);
  }

  template <class T, class Combine>
  SOFTFUSE_INLINE static T reduce(T value, Combine combine) {
    for (int distance = kLanes / 2; distance > 0; distance /= 2) {
      value = combine(value, __shfl_xor_sync(members(), value, distance));
    }
    __syncwarp(members());
    return value;
  }
#endif
};

using Warp = Lanes<hw::kWarpThreads>;
// For a head's row, which has work for few.
using RowTeam = Lanes<8>;

template <class Step>
struct Items {
  Step step;
  int64_t count;
};

template <class Team, class Step>
__global__ void run_step(const __grid_constant__ Items<Step> items) {
#ifdef __CUDA_ARCH__
  if (threadIdx.x == 0) hw::prefetch_parameters(items);
  hw::wait_for_previous_kernel();
  hw::let_next_kernel_start();
  for_each_item(items.count * Team::kLanes,
                [&](int64_t thread) { items.step.template run<Team>(thread / Team::kLanes); });
#endif
}

template <class Several = Warp, class Step>
void launch_step(const Step& step, int64_t items, void* stream) {
  using Team = std::conditional_t<Step::kIsTeamwork, Several, Solo>;
  if (items == 0) return;
  Launch shape = Launch::over(items * Team::kLanes, stream);
  shape.overlaps_previous = true;
  launch(run_step<Team, Step>, shape, Items<Step>{step, items});
}

}  // namespace softfuse::cuda
