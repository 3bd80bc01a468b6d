// The frame of a wide kernel: a producer warpgroup and two consumers, in a cluster.
#pragma once

#include "arch/cuda/launch.cuh"
#include "arch/sm90/attention_wide/stages.cuh"

namespace softfuse::sm90::wide {

inline constexpr int kThreads = ptx::kWarpgroupThreads + kConsumerThreads;

// A pass names its Params and its Shared storage, and has three roles: `load` for warp 0,
// `schedule` for one thread of warp 1 in a cluster's first CTA, and `consume`.
template <class Pass>
__global__ __launch_bounds__(kThreads, 1) void wide_attention(const __grid_constant__
                                                              typename Pass::Params params) {
  extern __shared__ __align__(kSwizzleAtomBytes) std::byte memory[];
  auto& shared = *reinterpret_cast<typename Pass::Shared*>(memory);
  if (threadIdx.x == 0) {
    shared.init_barriers(params.cluster);
    ptx::fence_mbarrier_init();
  }
  ptx::cluster_sync();

  const int warp = ptx::warp();
  if (warp < ptx::kWarpgroupWarps) {
    ptx::setmaxnreg_dec<40>();
    if (warp == 0) Pass::load(params, shared);
    if (warp == 1 && blockIdx.x % params.cluster.size() == 0 && ptx::elect_one())
      Pass::schedule(params, shared);
    __syncwarp();
  } else {
    ptx::setmaxnreg_inc<232>();
    Pass::consume(params, shared, warp - ptx::kWarpgroupWarps);
  }
  ptx::cluster_sync();
}

template <class Pass>
void launch_clusters(const typename Pass::Params& params, int clusters, void* stream) {
  constexpr int kSharedBytes = sizeof(typename Pass::Shared);
  static_assert(kSharedBytes <= 227 * 1024, "a CTA's limit on Hopper");
  const int size = params.cluster.size();
  cuda::allow_shared_bytes<wide_attention<Pass>>();
  cuda::launch(wide_attention<Pass>,
               {clusters * size, kThreads, stream, kSharedBytes, /*uses_pdl=*/true, size}, params);
}

}  // namespace softfuse::sm90::wide
