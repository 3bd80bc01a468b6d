// Attention forward on Hopper: a persistent kernel, one CTA on each SM. See docs/design/forward.md.
//
//   variants.h           tile shapes and stage counts
//   shared_storage.cuh   the memory budget, and who fills and releases each pipeline
//   producer.cuh         warps 0 to 2 of the producer warpgroup
//   sources/             how they load the keys and values, and what a second such warpgroup does
//   fetch.cuh            its warp 3, the tile scheduler
//   consumer.cuh         the other two or three warpgroups
//
// The build compiles this file once for each kernel in variants.h.
#include <tuple>

#include "arch/cuda/launch.cuh"
#include "arch/sm90/attention/consumer.cuh"
#include "arch/sm90/attention/fetch.cuh"
#include "arch/sm90/attention/sources/biased.cuh"
#include "arch/sm90/attention/sources/fp8_pages.cuh"
#include "arch/sm90/attention/sources/scaled_pages.cuh"
#include "arch/sm90/attention/sources/warm_up.cuh"

namespace softfuse::sm90 {
namespace {

// In the order of `Source`.
using Sources = std::tuple<TensorSource, PageSource, Fp8PageSource, ScaledPageSource>;

template <class Config>
__global__ __launch_bounds__(Config::kThreads, 1) void attention_forward(
    const __grid_constant__ ForwardParams params) {
  extern __shared__ __align__(kSwizzleAtomBytes) std::byte memory[];
  auto& shared = *reinterpret_cast<SharedStorage<Config>*>(memory);
  if (threadIdx.x == 0) shared.init_barriers();
  __syncthreads();

  const int warp = ptx::warp();
  constexpr int kProducerWarps = Config::kProducerWarpgroups * ptx::kWarpgroupWarps;
  if (warp < kProducerWarps) {
    ptx::setmaxnreg_dec<Config::kProducerRegisters>();
    if (warp < 2) {
      Config::supply(params, shared, warp);
    } else if (warp == 2) {
      ptx::prefetch_tensormap(params.prefill_queries);
      Config::produce(Producer<Config>{params, shared});
    } else if (Config::kProducerWarpgroups > 1 && warp >= ptx::kWarpgroupWarps) {
      Config::convert(params, shared, warp - ptx::kWarpgroupWarps);
    } else if (Config::kLists || (Config::kSchedulesInLane ? ptx::lane() == 0 : ptx::elect_one())) {
      const Worker worker{static_cast<int>(blockIdx.x), Config::kRowGroups * ptx::kWgmmaRows,
                          cuda::kMaxSummedKeys / Config::kBlockKeys};
      Fetcher<Config, SharedStorage<Config>>(params, shared, worker).run();
    }
  } else {
    ptx::setmaxnreg_inc<Config::kConsumerRegisters>();
    // The maps of scaled pages count in other units.
    if constexpr (Config::kIsPaged && !std::is_base_of_v<ScaledPageSource, Config>)
      prefetch_pages<Config>(params);
    // Asked for again, or it would be spilled.
    const int own = ptx::uniform(ptx::opaque(threadIdx.x) / ptx::kWarpThreads) - kProducerWarps;
    Consumer<Config>(params, shared, own).run();
  }
}

template <class Config>
void launch_config(const ForwardParams& params, void* stream) {
  cuda::launch<attention_forward<Config>>({params.schedule.workers, Config::kThreads, stream,
                                           tile::shared_bytes_of<SharedStorage<Config>>()},
                                          params);
}

}  // namespace

template <int kVariant, Scores kScores>
void launch_forward(const ForwardParams& params, void* stream) {
  using OfRow = std::tuple_element_t<static_cast<size_t>(kVariants[kVariant].source), Sources>;
  using Kv = std::conditional_t<kScores == Scores::kBiased, BiasedSource, OfRow>;
  if constexpr (kVariants[kVariant].shape.is_tf32()) {
    launch_config<ForwardConfig<Tf32Source, float, kVariant, kScores>>(params, stream);
  } else {
    with_half_type(params.problem.q.dtype, [&](auto type) {
      launch_config<ForwardConfig<Kv, decltype(type), kVariant, kScores>>(params, stream);
    });
  }
}

template void launch_forward<SOFTFUSE_VARIANT, Scores::SOFTFUSE_SCORES>(const ForwardParams&,
                                                                        void*);

}  // namespace softfuse::sm90
