// Attention forward on Hopper, for heads too wide to fuse and for float32: two large products, with
// the weights between them in the workspace. docs/wide-kernel.md describes it.
//
//   crew.h               how a cluster shares a tile
//   shared_storage.cuh   the memory budget, and who signals and awaits each barrier
//   loader.cuh           warp 0 of the producer warpgroup
//   ../scheduler.cuh     its warp 1, in a crew's first block
//   consumer.cuh         the other two warpgroups
//
// The build compiles this file once for each SOFTFUSE_ARITHMETIC and SOFTFUSE_SCORES.
#include "attention/sm90/scheduler.cuh"
#include "attention/sm90/wide/consumer.cuh"
#include "attention/sm90/wide/loader.cuh"
#include "cuda/launch.cuh"

namespace softfuse::sm90::wide {
namespace {

constexpr int kThreads = hw::kWarpgroupThreads + kConsumerThreads;

template <class Config>
__global__ __launch_bounds__(kThreads, 1) void wide_forward(const __grid_constant__ Params params) {
  extern __shared__ __align__(kSwizzleAtomBytes) std::byte memory[];
  auto& shared = *reinterpret_cast<SharedStorage<Config>*>(memory);
  const Crew& crew = params.crew;
  if (threadIdx.x == 0) shared.init_barriers(crew);
  hw::sync_cluster();

  const int warp = hw::warp();
  if (warp < hw::kWarpgroupWarps) {
    hw::shrink_registers<40>();
    if (warp == 0) Loader<Config>(params, shared).run();
    if (warp == 1 && blockIdx.x % crew.size() == 0 && hw::elect_lane()) {
      const Worker worker{static_cast<int>(blockIdx.x) / crew.size(), crew.rows(),
                          crew.segment_blocks};
      Scheduler<Config, SharedStorage<Config>>(params, shared, worker).run();
    }
    __syncwarp();
  } else {
    hw::grow_registers<232>();
    Consumer<Config>(params, shared, warp - hw::kWarpgroupWarps).run();
  }
  hw::sync_cluster();
}

template <class Config>
cuda::Launch prepare_launch(int crews, int size, void* stream) {
  constexpr int kSharedBytes = sizeof(SharedStorage<Config>);
  static_assert(kSharedBytes <= 227 * 1024, "a block's limit on Hopper");
  cuda::allow_shared_bytes<wide_forward<Config>, kSharedBytes>();
  return {crews * size, kThreads, stream, kSharedBytes, /*overlaps_previous=*/true, size};
}

}  // namespace

template <Arithmetic kArithmetic, Scores kScores>
void Kernel<kArithmetic, kScores>::launch(const Params& params, void* stream) {
  cuda::launch(wide_forward<Config<kArithmetic, kScores>>,
               prepare_launch<Config<kArithmetic, kScores>>(params.schedule.workers,
                                                            params.crew.size(), stream),
               params);
}

template <Arithmetic kArithmetic, Scores kScores>
int Kernel<kArithmetic, kScores>::count_crews(int size) {
  int count = 0;
  const auto ask = [&](auto* config) {
    return cudaOccupancyMaxActiveClusters(&count, wide_forward<Config<kArithmetic, kScores>>,
                                          config);
  };
  cuda::check(
      cuda::with_config(prepare_launch<Config<kArithmetic, kScores>>(1, size, nullptr), ask),
      "count the clusters that fit");
  return count;
}

template struct Kernel<Arithmetic::SOFTFUSE_ARITHMETIC, Scores::SOFTFUSE_SCORES>;

}  // namespace softfuse::sm90::wide
