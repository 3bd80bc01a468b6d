// Attention forward on Hopper: a persistent kernel with one block on each multiprocessor.
//
//   config.h             tile shapes and stage counts
//   shared_storage.cuh   the memory budget, and who fills and releases each ring
//   page_loader.cuh      warps 0 and 1 of the producer warpgroup, for paged keys and values
//   loader.cuh           its warp 2
//   scheduler.cuh        its warp 3
//   consumer.cuh         the other two or three warpgroups
//
// The build compiles this file once for each SOFTFUSE_SOURCE, SOFTFUSE_SHAPE and SOFTFUSE_SCORES.
#include "attention/sm90/consumer.cuh"
#include "attention/sm90/loader.cuh"
#include "attention/sm90/page_loader.cuh"
#include "attention/sm90/scheduler.cuh"
#include "cuda/launch.cuh"

namespace softfuse::sm90 {
namespace {

template <class Config>
__global__ __launch_bounds__(Config::kThreads, 1) void attention_forward(
    const __grid_constant__ ForwardParams params) {
  extern __shared__ __align__(kSwizzleAtomBytes) std::byte memory[];
  auto& shared = *reinterpret_cast<SharedStorage<Config>*>(memory);
  if (threadIdx.x == 0) shared.init_barriers();
  __syncthreads();

  const int warp = hw::warp();
  if (warp < hw::kWarpgroupWarps) {
    hw::shrink_registers<Config::kProducerRegisters>();
    if constexpr (Config::kIsPaged) {
      if (warp == 0) PageLoader<Config, true>(params, shared).run();
      if (warp == 1) PageLoader<Config, false>(params, shared).run();
    }
    if (warp == 2) Loader<Config>(params, shared).run();
    if (warp == 3 && hw::elect_lane()) {
      const Worker worker{static_cast<int>(blockIdx.x), Config::kRowGroups * hw::kMmaRows,
                          gpu::kMostSummedKeys / Config::kBlockKeys};
      Scheduler<Config, SharedStorage<Config>>(params, shared, worker).run();
    }
  } else {
    hw::grow_registers<Config::kConsumerRegisters>();
    Consumer<Config>(params, shared, warp - hw::kWarpgroupWarps).run();
  }
}

template <class Config>
void launch_config(const ForwardParams& params, void* stream) {
  static_assert(sizeof(SharedStorage<Config>) <= 227 * 1024, "a block's limit on Hopper");
  cuda::allow_shared_bytes<attention_forward<Config>>();
  cuda::launch(attention_forward<Config>,
               {.blocks = params.schedule.workers,
                .threads = Config::kThreads,
                .stream = stream,
                .shared_bytes = sizeof(SharedStorage<Config>),
                .overlaps_previous = true},
               params);
}

}  // namespace

template <Source kSource, int kShape, Scores kScores>
void launch_forward(const ForwardParams& params, void* stream) {
  if (params.problem.q.dtype == DType::kBFloat16) {
    launch_config<ForwardConfig<BFloat16, kSource, kShape, kScores>>(params, stream);
  } else {
    launch_config<ForwardConfig<Float16, kSource, kShape, kScores>>(params, stream);
  }
}

template void launch_forward<Source::SOFTFUSE_SOURCE, SOFTFUSE_SHAPE, Scores::SOFTFUSE_SCORES>(
    const ForwardParams&, void*);

}  // namespace softfuse::sm90
