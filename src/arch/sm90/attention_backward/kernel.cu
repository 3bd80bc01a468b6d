// Attention backward on Hopper, in five GEMMs: a persistent kernel with one CTA on each SM.
// docs/design/backward.md describes it.
//
//   variants.h           tile shapes and stage counts
//   shared_storage.cuh   the memory budget, and who fills and releases each pipeline
//   producer.cuh         warp 0 of the producer warpgroup
//   fetch.cuh            its warp 1, the tile scheduler
//   dq_writer.cuh        its warps 2 and 3
//   consumer.cuh         the other two warpgroups
//   dkv_accum.cuh        what they hold
//   round.cu             the kernel that follows, and overlaps its end
//
// The build compiles this file once for each kernel in variants.h.
#include "arch/cuda/launch.cuh"
#include "arch/sm90/attention_backward/consumer.cuh"
#include "arch/sm90/attention_backward/dq_writer.cuh"
#include "arch/sm90/attention_backward/fetch.cuh"
#include "arch/sm90/attention_backward/producer.cuh"

namespace softfuse::backward::fused {
namespace {

constexpr int kThreads = (1 + kConsumers) * ptx::kWarpgroupThreads;

template <class Config>
__global__ __launch_bounds__(kThreads,
                             1) void attention_backward(const __grid_constant__ Params params) {
  extern __shared__ __align__(kSwizzleAtomBytes) std::byte memory[];
  auto& shared = *reinterpret_cast<SharedStorage<Config>*>(memory);
  if (threadIdx.x == 0) shared.init_barriers();
  Config::kIsPair ? ptx::cluster_sync() : __syncthreads();
  const bool is_first = !Config::kIsPair || ptx::rank_in_pair() == 0;

  const int warp = ptx::warp();
  if (warp < ptx::kWarpgroupWarps) {
    ptx::setmaxnreg_dec<Config::kProducerRegisters>();
    if (warp == 0) Producer<Config>(params, shared).run();
    if (warp == 1 && is_first && (Config::kLists || ptx::elect_one())) {
      fetch_tiles<Config::kLists, Side::kKeys>(
          params, params.schedule, params.lists, blockIdx.x / Config::kShape.cluster_size,
          shared.scheduler, [&](const Work& done) {
            if (Config::kLists && done.parts > 1 &&
                !is_last_part(params, done, TilePart::kArrivals - 1))
              return;
            int* const counts = params.tiles_done(done.view.index - params.chunk.first);
            ptx::count_after_stores(counts[params.schedule.head_group_of(done)]);
          });
    }
    // The rounding starts once every CTA has allowed it.
    if (warp == 1 && !is_first) ptx::launch_dependents();
    if (warp == 2) ptx::prefetch_parameters<Summing>(params);
    if (warp >= 2) DqWriter<Config>(params, shared, warp - 2).run();
  } else {
    ptx::setmaxnreg_inc<Config::kConsumerRegisters>();
    const int own = warp - ptx::kWarpgroupWarps;
    if constexpr (!Config::kIsPair) {
      Consumer<Config, Role::kBoth>(params, shared, own).run();
    } else if (is_first) {
      Consumer<Config, Role::kKeys>(params, shared, own).run();
    } else {
      Consumer<Config, Role::kValues>(params, shared, own).run();
    }
  }
  if constexpr (Config::kIsPair) ptx::cluster_sync();
}

}  // namespace

template <int kVariant, cuda::Scores kScores>
void launch_tiles(const Params& params, int workers, void* stream) {
  with_half_type(params.problem.q.dtype, [&](auto type) {
    using Own = Config<decltype(type), kVariant, kScores>;
    constexpr int kCtas = Own::kShape.cluster_size;
    cuda::launch<attention_backward<Own>>(
        {workers * kCtas, kThreads, stream, tile::shared_bytes_of<SharedStorage<Own>>(), kCtas},
        params);
  });
}

template void launch_tiles<SOFTFUSE_VARIANT, cuda::Scores::SOFTFUSE_SCORES>(const Params&, int,
                                                                            void*);

}  // namespace softfuse::backward::fused
