// Runs a step that is written for a team (math/team.h) on warps or on threads.
#pragma once

#include <cstdint>
#include <type_traits>

#include "cuda/hw/barrier.cuh"
#include "cuda/launch.cuh"
#include "math/team.h"

namespace softfuse::cuda {

// It says __host__ too, since the steps do. Only the device's version is ever called.
struct Warp {
  static constexpr int kLanes = hw::kWarpThreads;

#ifdef __CUDA_ARCH__
  SOFTFUSE_INLINE static int lane() { return hw::lane(); }

  SOFTFUSE_INLINE static int rank(bool is_counted) {
    return __popc(__ballot_sync(hw::kAllLanes, is_counted) & (1U << lane()) - 1);
  }

  template <class T, class Combine>
  SOFTFUSE_INLINE static T reduce(T value, Combine combine) {
    for (int distance = kLanes / 2; distance > 0; distance /= 2) {
      value = combine(value, __shfl_xor_sync(hw::kAllLanes, value, distance));
    }
    __syncwarp();
    return value;
  }
#endif
};

template <class Step>
struct Items {
  Step step;
  int64_t count;
};

template <class Team, class Step>
__global__ void run_step(const __grid_constant__ Items<Step> items) {
#ifdef __CUDA_ARCH__
  hw::wait_for_previous_kernel();
  hw::let_next_kernel_start();
  for_each_item(items.count * Team::kLanes, [&](int64_t thread) {
    items.step.template run<Team>(static_cast<int>(thread / Team::kLanes));
  });
#endif
}

template <class Step>
void launch_step(const Step& step, int items, void* stream) {
  using Team = std::conditional_t<Step::kIsTeamwork, Warp, Solo>;
  if (items == 0) return;
  Launch shape = Launch::over(int64_t{items} * Team::kLanes, stream);
  shape.overlaps_previous = true;
  launch(run_step<Team, Step>, shape, Items<Step>{step, items});
}

}  // namespace softfuse::cuda
