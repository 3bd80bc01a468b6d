// Runs an auxiliary kernel that is written for a team (base/team.h) on warps or on threads.
#pragma once

#include "arch/cuda/launch.cuh"
#include "arch/cuda/ptx/barrier.cuh"
#include "arch/cuda/ptx/copy.cuh"
#include "base/team.h"

namespace softfuse::cuda {

// Neighbours in a warp. It says __host__ too, since the auxiliary kernels do. Only the device's
// version is ever called.
template <int kCount>
struct Lanes : Solo {
  static constexpr int kLanes = kCount;

#ifdef SOFTFUSE_ON_GPU
  SOFTFUSE_INLINE static int lane() { return threadIdx.x % kLanes; }
  SOFTFUSE_INLINE static uint32_t members() {
    return ptx::kAllLanes >> (ptx::kWarpThreads - kLanes) << (ptx::lane() - lane());
  }

  SOFTFUSE_INLINE static int rank(bool is_counted) {
    return __popc(__ballot_sync(members(), is_counted) & members() & (1U << ptx::lane()) - 1);
  }

  SOFTFUSE_INLINE static uint32_t vote(bool is_set) {
    return (__ballot_sync(members(), is_set) & members()) >> (ptx::lane() - lane());
  }
  SOFTFUSE_INLINE static int count(bool is_counted) { return __popc(vote(is_counted)); }
  SOFTFUSE_INLINE static int from_lane(int value, int source) {
    return __shfl_sync(members(), value, ptx::lane() - lane() + source);
  }
  SOFTFUSE_INLINE static int least(int value) { return __reduce_min_sync(members(), value); }
  SOFTFUSE_INLINE static int greatest(int value) { return __reduce_max_sync(members(), value); }
  SOFTFUSE_INLINE static void sync() { __syncwarp(members()); }

  template <class T>
  SOFTFUSE_INLINE static T reduce(T value, auto combine) {
    for (int distance = kLanes / 2; distance > 0; distance /= 2) {
      value = combine(value, __shfl_xor_sync(members(), value, distance));
    }
    __syncwarp(members());
    return value;
  }
#endif
};

using Warp = Lanes<ptx::kWarpThreads>;
// For a head's row, which has work for few.
using RowTeam = Lanes<8>;

template <class AuxKernel>
struct Items {
  AuxKernel kernel;
  int64_t count;
};

template <class Team, class AuxKernel>
__global__ void aux_kernel(const __grid_constant__ Items<AuxKernel> items) {
#ifdef SOFTFUSE_ON_GPU
  // A brief one is over so soon that the next kernel should start before it does.
  constexpr bool kIsBrief = requires { requires AuxKernel::kIsBrief; };
  if (kIsBrief) ptx::launch_dependents();
  if (threadIdx.x == 0) ptx::prefetch_parameters(items);
  ptx::griddepcontrol_wait();
  if (!kIsBrief) ptx::launch_dependents();
  for_each_item(items.count * Team::kLanes,
                [&](int64_t thread) { run_item(items.kernel, Team{}, thread / Team::kLanes); });
#endif
}

template <class Several = Warp, class AuxKernel>
void launch_aux_kernel(const AuxKernel& kernel, int64_t items, void* stream) {
  using Team = std::conditional_t<Cooperative<AuxKernel>, Several, Solo>;
  if (items == 0) return;
  launch<aux_kernel<Team, AuxKernel>>(Launch::over(items * Team::kLanes, stream, true),
                                      Items<AuxKernel>{kernel, items});
}

}  // namespace softfuse::cuda
