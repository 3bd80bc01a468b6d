// Attention forward on Hopper's 8-bit tensor cores: a persistent kernel, one CTA on each SM. See
// docs/design/8-bit.md.
//
//   copy.cuh, pages.cuh   warps 0 to 2 of the producer warpgroup. Warp 3 is the scheduler.
//   consumer.cuh          the other two or three warpgroups
//
// The build compiles this file once for each kernel in variants.h.
#include "arch/cuda/launch.cuh"
#include "arch/sm90/attention/fetch.cuh"
#include "arch/sm90/attention/sources/warm_up.cuh"
#include "arch/sm90/attention_8bit/consumer.cuh"
#include "arch/sm90/attention_8bit/copy.cuh"
#include "arch/sm90/attention_8bit/pages.cuh"

namespace softfuse::sm90::eight_bit {
namespace {

template <class Config>
__global__ __launch_bounds__(Config::kThreads,
                             1) void attention_8bit(const __grid_constant__ Params params) {
  extern __shared__ __align__(kSwizzleAtomBytes) std::byte memory[];
  auto& shared = *reinterpret_cast<SharedStorage<Config>*>(memory);
  if (threadIdx.x == 0) shared.init_barriers();
  __syncthreads();

  const int warp = ptx::warp();
  if (warp >= ptx::kWarpgroupWarps) {
    ptx::setmaxnreg_inc<Config::kConsumerRegisters>();
    if constexpr (Config::kIsPaged) prefetch_pages<Config>(params);
    ConsumerState<Config> state{warp - ptx::kWarpgroupWarps};
    shared.scheduler.for_each_work(
        [&](const WorkTile& work) { Consumer<Config>(params, shared, state, work).run(); });
    Config::Staging::wait_until_sent();
    return;
  }
  ptx::setmaxnreg_dec<Config::kProducerRegisters>();
  if (warp < Config::kWarps) {
    Config::supply(params, shared, warp);
  } else if (warp == 3 && (Config::kLists || ptx::elect_one())) {
    const Worker worker{static_cast<int>(blockIdx.x), Config::kRowGroups * ptx::kWgmmaRows,
                        cuda::kMaxSummedKeys / Config::kBlockKeys};
    Fetcher<Config, SharedStorage<Config>>(params, shared, worker).run();
  }
}

template <class Config>
void launch_config(const Params& params, void* stream) {
  cuda::launch<attention_8bit<Config>>({params.schedule.workers, Config::kThreads, stream,
                                        tile::shared_bytes_of<SharedStorage<Config>>()},
                                       params);
}

}  // namespace

template <int kVariant, Scores kScores>
void launch_forward(const Params& params, void* stream) {
  // An FP8 result passes through either.
  with_half_type(params.results.out.dtype, [&]<class Out>(Out) {
    if constexpr (kVariants[kVariant].source == Source::kFp8Pages) {
      launch_config<Config<CacheSource, Out, Float8E4M3, kVariant, kScores>>(params, stream);
    } else {
      is_float8(params.problem.q.dtype)
          ? launch_config<Config<CopySource, Out, Float8E4M3, kVariant, kScores>>(params, stream)
          : launch_config<Config<CopySource, Out, Out, kVariant, kScores>>(params, stream);
    }
  });
}

template void launch_forward<SOFTFUSE_VARIANT, Scores::SOFTFUSE_SCORES>(const Params&, void*);

}  // namespace softfuse::sm90::eight_bit
