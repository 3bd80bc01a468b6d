// The frame of a wide kernel: a producer warpgroup and two consumers, in a cluster.
#pragma once

#include "arch/cuda/launch.cuh"
#include "arch/sm90/attention_wide/stages.cuh"

namespace softfuse::sm90::wide {

inline constexpr int kThreads = hw::kWarpgroupThreads + kConsumerThreads;

// A pass names its Params and its Shared storage, and has three roles: `load` for warp 0,
// `schedule` for one thread of warp 1 in a crew's first block, and `consume`.
template <class Pass>
__global__ __launch_bounds__(kThreads, 1) void wide_attention(const __grid_constant__
                                                              typename Pass::Params params) {
  extern __shared__ __align__(kSwizzleAtomBytes) std::byte memory[];
  auto& shared = *reinterpret_cast<typename Pass::Shared*>(memory);
  if (threadIdx.x == 0) {
    shared.init_barriers(params.crew);
    hw::publish_barriers();
  }
  hw::sync_cluster();

  const int warp = hw::warp();
  if (warp < hw::kWarpgroupWarps) {
    hw::shrink_registers<40>();
    if (warp == 0) Pass::load(params, shared);
    if (warp == 1 && blockIdx.x % params.crew.size() == 0 && hw::elect_lane())
      Pass::schedule(params, shared);
    __syncwarp();
  } else {
    hw::grow_registers<232>();
    Pass::consume(params, shared, warp - hw::kWarpgroupWarps);
  }
  hw::sync_cluster();
}

template <class Pass>
void launch_crews(const typename Pass::Params& params, int crews, void* stream) {
  constexpr int kSharedBytes = sizeof(typename Pass::Shared);
  static_assert(kSharedBytes <= 227 * 1024, "a block's limit on Hopper");
  const int size = params.crew.size();
  cuda::allow_shared_bytes<wide_attention<Pass>>();
  cuda::launch(wide_attention<Pass>,
               {crews * size, kThreads, stream, kSharedBytes, /*overlaps_previous=*/true, size},
               params);
}

}  // namespace softfuse::sm90::wide
