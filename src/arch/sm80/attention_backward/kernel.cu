// Attention backward on Ampere and later GPUs: persistent CTAs, which fetch tiles of one side.
//
// The build compiles this file once for each kernel in variants.h.
#include "arch/cuda/launch.cuh"
#include "arch/cuda/ptx/barrier.cuh"
#include "arch/cuda/team.cuh"
#include "arch/sm80/attention_backward/resident_tile.cuh"
#include "arch/sm80/attention_backward/wide_tile.cuh"

namespace softfuse::backward::sm80 {
namespace {

template <class Config>
__global__ __launch_bounds__(Config::kThreads, Config::kShape.max_ctas) void attention_backward(
    const __grid_constant__ Params params) {
  extern __shared__ __align__(kSwizzleAtomBytes) std::byte memory[];
  using Tile = std::conditional_t<Config::kShape.is_wide(), WideTile<Config>, ResidentTile<Config>>;
  ptx::griddepcontrol_wait();
  ptx::launch_dependents();
  for (int buffer = 0;; buffer ^= 1) {
    WorkTile& work = reinterpret_cast<WorkTile*>(memory)[buffer];
    if constexpr (Config::kLists) {
      if (ptx::warp() == 0)
        params.lists.fetch<Config::kSide>(cuda::Warp{}, params, params.schedule, Config::kBlockRows,
                                          blockIdx.x, work);
    } else if (threadIdx.x == 0) {
      params.schedule.fetch(params, Config::kBlockRows, work, [] {});
    }
    if (threadIdx.x == 0) work.complete(params);
    __syncthreads();
    if (work.is_end()) return;
    Tile(params, work, memory + mma::kHeaderBytes).run();
  }
}

template <class Config>
void launch_if_asked(const Params& params, int workers, void* stream) {
  if (params.gradient_set != Config::kGradientSet) return;
  const int bytes = Config::kFootprint.bytes(params.stages);
  cuda::launch<attention_backward<Config>>({workers, Config::kThreads, stream, bytes}, params);
}

}  // namespace

template <int kVariant, cuda::Scores kScores>
void launch_tiles(const Params& params, int workers, void* stream) {
  with_arithmetic(cuda::arithmetic_of(params.problem), [&](auto arithmetic) {
    if constexpr (arithmetic() <= Arithmetic::kFloat16 ||
                  (kVariant == kWideVariant && kScores == cuda::Scores::kGeneral)) {
      using enum GradientSet;
      if constexpr (has_kernel(kVariant, kQueries))
        launch_if_asked<Config<arithmetic(), kVariant, kQueries, kScores>>(params, workers, stream);
      launch_if_asked<Config<arithmetic(), kVariant, kKeys, kScores>>(params, workers, stream);
      if constexpr (has_kernel(kVariant, kBoth))
        launch_if_asked<Config<arithmetic(), kVariant, kBoth, kScores>>(params, workers, stream);
    }
  });
}

template void launch_tiles<SOFTFUSE_VARIANT, cuda::Scores::SOFTFUSE_SCORES>(const Params&, int,
                                                                            void*);

}  // namespace softfuse::backward::sm80
