// The frame of a wide kernel: a producer warpgroup and two consumers, in a cluster.
#pragma once

#include "arch/cuda/launch.cuh"
#include "arch/sm90/attention_wide/stages.cuh"

namespace softfuse::sm90::wide {

inline constexpr int kThreads = ptx::kWarpgroupThreads + kConsumerThreads;

// `Producer` runs in warp 0, its `fetch` in warp 1, or one of its threads, in a cluster's first
// CTA, and `Consumer` in the other warpgroups.
template <class Params, class Shared, class Producer, class Consumer>
__global__ __launch_bounds__(kThreads,
                             1) void wide_attention(const __grid_constant__ Params params) {
  extern __shared__ __align__(kSwizzleAtomBytes) std::byte memory[];
  auto& shared = *reinterpret_cast<Shared*>(memory);
  if (threadIdx.x == 0) {
    shared.init_barriers(params.cluster);
    ptx::fence_mbarrier_init();
  }
  ptx::cluster_sync();

  const int warp = ptx::warp();
  if (warp < ptx::kWarpgroupWarps) {
    ptx::setmaxnreg_dec<40>();
    if (warp == 0) Producer(params, shared).run();
    if (warp == 1 && blockIdx.x % params.cluster.size() == 0 &&
        (Producer::kFetchesByWarp || ptx::elect_one()))
      Producer::fetch(params, shared);
    __syncwarp();
  } else {
    ptx::setmaxnreg_inc<232>();
    Consumer(params, shared, warp - ptx::kWarpgroupWarps).run();
  }
  ptx::cluster_sync();
}

template <class Shared, class Producer, class Consumer, class Params>
void launch_clusters(const Params& params, int clusters, void* stream) {
  const int size = params.cluster.size();
  cuda::launch<wide_attention<Params, Shared, Producer, Consumer>>(
      {clusters * size, kThreads, stream, tile::shared_bytes_of<Shared>(), size}, params);
}

}  // namespace softfuse::sm90::wide
