// Attention backward on Ampere and later GPUs: persistent blocks, which draw tiles of one side.
//
// The build compiles this file once for each SOFTFUSE_SHAPE and SOFTFUSE_SCORES.
#include "arch/cuda/attention_backward/fetch.cuh"
#include "arch/cuda/launch.cuh"
#include "arch/cuda/ptx/barrier.cuh"
#include "arch/sm80/attention_backward/resident_tile.cuh"
#include "arch/sm80/attention_backward/wide_tile.cuh"

namespace softfuse::backward::sm80 {
namespace {

template <class Config>
__global__ __launch_bounds__(Config::kThreads, Config::kShape.most_blocks) void attention_backward(
    const __grid_constant__ Params params) {
  extern __shared__ __align__(kSwizzleAtomBytes) std::byte memory[];
  using Tile = std::conditional_t<Config::kShape.is_wide(), WideTile<Config>, ResidentTile<Config>>;
  hw::wait_for_previous_kernel();
  hw::let_next_kernel_start();
  for (int slot = 0;; slot ^= 1) {
    Assignment& work = reinterpret_cast<Assignment*>(memory)[slot];
    if (threadIdx.x == 0) {
      draw_tile(params, params.schedule, Config::kBlockRows, work);
      work.complete(params);
    }
    __syncthreads();
    if (work.is_end()) return;
    Tile(params, work, memory + mma::kHeaderBytes).run();
  }
}

template <class Config>
void launch_config(const Params& params, int workers, void* stream) {
  cuda::allow_shared_bytes<attention_backward<Config>>();
  cuda::launch(attention_backward<Config>,
               {workers, Config::kThreads, stream, Config::kFootprint.bytes(params.stages),
                /*overlaps_previous=*/true},
               params);
}

}  // namespace

template <int kShape, gpu::Scores kScores>
void launch_tiles(const Params& params, int workers, void* stream) {
  with_arithmetic(gpu::arithmetic_of(params.problem), [&](auto arithmetic) {
    if constexpr (arithmetic() <= Arithmetic::kFloat16 ||
                  (kShape == kWideShape && kScores != gpu::Scores::kPlain)) {
      const auto launch_if = [&]<Duty kDuty>(std::integral_constant<Duty, kDuty>) {
        if (params.duty != kDuty) return;
        launch_config<Config<decltype(arithmetic)::value, kShape, kDuty, kScores>>(params, workers,
                                                                                   stream);
      };
      launch_if(std::integral_constant<Duty, Duty::kQueries>());
      launch_if(std::integral_constant<Duty, Duty::kKeys>());
      if constexpr (kShape != kWideShape) launch_if(std::integral_constant<Duty, Duty::kBoth>());
    }
  });
}

template void launch_tiles<SOFTFUSE_SHAPE, gpu::Scores::SOFTFUSE_SCORES>(const Params&, int, void*);

}  // namespace softfuse::backward::sm80
