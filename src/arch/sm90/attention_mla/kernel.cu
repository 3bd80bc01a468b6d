// MLA on Hopper: a persistent kernel, one CTA on each SM. See docs/design/forward.md.
//
//   config.cuh         the budgets of registers and shared memory
//   key_ring.cuh       the pipeline of keys
//   sources.cuh        warps 0 to 2 of the producer warpgroup. Warp 3 is the scheduler.
//   loader.cuh         how they load keys
//   scores.cuh         the second warpgroup
//   values.cuh         the other two
//   widener.cuh        how they widen FP8 keys
//
// The build compiles this file once for each kernel in variants.h.
#include "arch/cuda/launch.cuh"
#include "arch/sm90/attention/fetch.cuh"
#include "arch/sm90/attention/sources/warm_up.cuh"
#include "arch/sm90/attention_mla/scores.cuh"
#include "arch/sm90/attention_mla/sources.cuh"
#include "arch/sm90/attention_mla/values.cuh"

namespace softfuse::sm90::mla {
namespace {

template <class Config>
__global__ __launch_bounds__(Config::kThreads,
                             1) void attention_mla(const __grid_constant__ ForwardParams params) {
  extern __shared__ __align__(kSwizzleAtomBytes) std::byte memory[];
  auto& shared = *reinterpret_cast<SharedStorage<Config>*>(memory);
  if (threadIdx.x == 0) shared.init_barriers();
  __syncthreads();

  const int warp = ptx::warp();
  if (warp >= 2 * ptx::kWarpgroupWarps) {
    ptx::setmaxnreg_inc<Config::kValueRegisters>();
    ValueConsumer<Config>(params, shared, warp - 2 * ptx::kWarpgroupWarps).run();
  } else if (warp >= ptx::kWarpgroupWarps) {
    ptx::setmaxnreg_inc<Config::kScoreRegisters>();
    prefetch_pages<Config>(params);
    ScoreConsumer<Config>(params, shared, warp - ptx::kWarpgroupWarps).run();
  } else {
    ptx::setmaxnreg_dec<Config::kProducerRegisters>();
    if (warp < 2) {
      Config::supply(params, shared, warp);
    } else if (warp == 2) {
      ptx::prefetch_tensormap(params.prefill_queries);
      Config::produce(Producer<Config>{params, shared});
    } else if (ptx::elect_one()) {
      const Worker worker{static_cast<int>(blockIdx.x), ptx::kWgmmaRows,
                          cuda::kMaxSummedKeys / Config::kBlockKeys};
      Fetcher<Config, SharedStorage<Config>>(params, shared, worker).run();
    }
  }
}

}  // namespace

template <int kVariant>
void launch(const ForwardParams& params, void* stream) {
  constexpr Source kSource = kVariants[kVariant].source;
  using Kv =
      std::conditional_t<kSource == Source::kPages, Pages,
                         std::conditional_t<kSource == Source::kFp8Pages, Fp8Pages, ScaledPages>>;
  with_half_type(params.problem.q.dtype, [&](auto type) {
    using Own = Config<Kv, decltype(type), kVariant>;
    cuda::launch<attention_mla<Own>>({params.schedule.workers, Own::kThreads, stream,
                                      tile::shared_bytes_of<SharedStorage<Own>>()},
                                     params);
  });
}

template void launch<SOFTFUSE_VARIANT>(const ForwardParams&, void*);

}  // namespace softfuse::sm90::mla
