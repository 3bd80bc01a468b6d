// Attention forward on Hopper: a persistent kernel, one CTA on each SM. See docs/design/forward.md.
//
//   variants.h           tile shapes and stage counts
//   shared_storage.cuh   the memory budget, and who fills and releases each pipeline
//   page_producer.cuh    warps 0 and 1 of the producer warpgroup, for paged keys and values
//   converters.cuh       the same two, for FP8 pages and for TF32 values
//   producer.cuh         its warp 2
//   fetch.cuh            its warp 3, the tile scheduler
//   consumer.cuh         the other two or three warpgroups
//   warm_up.cuh          what they do until there is work
//
// The build compiles this file once for each kernel in variants.h.
#include "arch/cuda/launch.cuh"
#include "arch/sm90/attention/consumer.cuh"
#include "arch/sm90/attention/converters.cuh"
#include "arch/sm90/attention/fetch.cuh"
#include "arch/sm90/attention/page_producer.cuh"
#include "arch/sm90/attention/producer.cuh"
#include "arch/sm90/attention/warm_up.cuh"

namespace softfuse::sm90 {
namespace {

// The role of warp 0 or 1, if it has one.
template <class Config>
SOFTFUSE_DEVICE void supply(const ForwardParams& params, SharedStorage<Config>& shared, int warp) {
  if constexpr (Config::kSource == Source::kPages) {
    load_pages(params, shared, warp == 0);
  } else if constexpr (Config::kSource == Source::kFp8Pages) {
    const DType dtype = params.problem.k.dtype;
    warp == 0 ? widen_fp8<true>(shared, dtype) : widen_fp8<false>(shared, dtype);
  } else if constexpr (Config::kIsTf32) {
    warp == 0 ? transpose_values(shared, 0) : transpose_values(shared, 1);
  }
}

template <class Config>
__global__ __launch_bounds__(Config::kThreads, 1) void attention_forward(
    const __grid_constant__ ForwardParams params) {
  extern __shared__ __align__(kSwizzleAtomBytes) std::byte memory[];
  auto& shared = *reinterpret_cast<SharedStorage<Config>*>(memory);
  if (threadIdx.x == 0) shared.init_barriers();
  __syncthreads();

  const int warp = ptx::warp();
  if (warp < ptx::kWarpgroupWarps) {
    ptx::setmaxnreg_dec<Config::kProducerRegisters>();
    if (warp < 2) {
      supply(params, shared, warp);
    } else if (warp == 2) {
      Producer<Config>(params, shared).run();
    } else if (Config::kSchedulesInLane ? ptx::lane() == 0 : ptx::elect_one()) {
      const Worker worker{static_cast<int>(blockIdx.x), Config::kRowGroups * ptx::kWgmmaRows,
                          cuda::kMaxSummedKeys / Config::kBlockKeys};
      Fetcher<Config, SharedStorage<Config>>(params, shared, worker).run();
    }
  } else {
    ptx::setmaxnreg_inc<Config::kConsumerRegisters>();
    if constexpr (Config::kIsPaged) prefetch_pages<Config>(params);
    // Asked for again, or it would be spilled.
    const int own =
        ptx::uniform(ptx::opaque(threadIdx.x) / ptx::kWarpThreads) - ptx::kWarpgroupWarps;
    Consumer<Config>(params, shared, own).run();
  }
}

template <class Config>
void launch_config(const ForwardParams& params, void* stream) {
  static_assert(sizeof(SharedStorage<Config>) <= 227 * 1024, "a CTA's limit on Hopper");
  cuda::allow_shared_bytes<attention_forward<Config>>();
  cuda::launch(attention_forward<Config>,
               {.ctas = params.schedule.workers,
                .threads = Config::kThreads,
                .stream = stream,
                .shared_bytes = sizeof(SharedStorage<Config>),
                .uses_pdl = true},
               params);
}

}  // namespace

template <int kVariant, Scores kScores>
void launch_forward(const ForwardParams& params, void* stream) {
  if constexpr (kVariants[kVariant].shape.is_tf32()) {
    launch_config<ForwardConfig<float, kVariant, kScores>>(params, stream);
  } else if (params.problem.q.dtype == DType::kBFloat16) {
    launch_config<ForwardConfig<BFloat16, kVariant, kScores>>(params, stream);
  } else {
    launch_config<ForwardConfig<Float16, kVariant, kScores>>(params, stream);
  }
}

template void launch_forward<SOFTFUSE_VARIANT, Scores::SOFTFUSE_SCORES>(const ForwardParams&,
                                                                        void*);

}  // namespace softfuse::sm90
