// Attention forward on Hopper's 8-bit tensor cores: a persistent kernel, one CTA on each SM. See
// docs/design/8-bit.md.
//
// Warp 0 is the producer, and warp 3 the fused kernel's scheduler. The other warpgroups are
// consumers. The build compiles this file once for each kernel in variants.h.
#include "arch/cuda/launch.cuh"
#include "arch/sm90/attention/fetch.cuh"
#include "arch/sm90/attention_8bit/consumer.cuh"

namespace softfuse::sm90::eight_bit {
namespace {

// The consumers load them themselves.
SOFTFUSE_DEVICE void prefetch_queries(const AttentionProblem& problem, const WorkTile& work) {
  constexpr int kLineBytes = 128;
#pragma unroll 1
  for (int row = ptx::lane(); row < work.queries.size() << work.shape.heads_log2;
       row += ptx::kWarpThreads) {
    const int token =
        work.sequence.queries.begin + work.queries.begin + (row >> work.shape.heads_log2);
    const int head = work.first_head + min(row & (work.shape.heads() - 1), work.heads - 1);
    const std::byte* const first =
        problem.q.at(problem.batch.outer_index(work.sequence), token, head);
#pragma unroll 1
    for (int byte = 0; byte < problem.dim * problem.q.stride_bytes[3]; byte += kLineBytes)
      ptx::prefetch(first + byte);
  }
  __syncwarp();
}

template <class Config>
SOFTFUSE_DEVICE void produce(const Params& params, SharedStorage<Config>& shared) {
  tile::PipelineState<Config::kShape.key_stages> keys;
  tile::PipelineState<Config::kShape.value_stages> values;
  const auto load = [](const std::byte* block, auto& stages, auto& pipeline, auto& state) {
    ptx::Mbarrier& full_barrier = pipeline.acquire(state);
    if (ptx::elect_one()) {
      full_barrier.arrive_expect_tx(stages[0].kLoadedBytes);
      ptx::bulk_load(block, stages[0].kLoadedBytes, ptx::shared_address(&stages[state.index]),
                     full_barrier);
    }
    __syncwarp();
    state.advance();
  };
  shared.scheduler.for_each_work([&](const WorkTile& work) {
    prefetch_queries(params.problem, work);
    const int last = ptx::uniform(work.blocks.count) - 1;
    // The next tile is fetched when this many blocks are left to load.
    const int notice = min(last, work.blocks.is_listed<Config::kLists>() ? 3 : 1);
#pragma unroll 1
    for (int block = last; block >= 0; --block) {
      if (block == notice) shared.scheduler.request_by_warp();
      const Range own = work.blocks.keys_of<Config::kLists>(block, kBlockKeys);
      const int slot = own.is_empty() ? params.blocks.slots - 1
                                      : Blocks::first_slot(params.problem.batch, work.sequence) +
                                            own.begin / kBlockKeys;
      load(params.blocks.keys_at(work.kv_head, slot), shared.keys, shared.key_pipeline, keys);
      load(params.blocks.values_at(work.kv_head, slot), shared.values, shared.value_pipeline,
           values);
    }
  });
}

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
    ConsumerState<Config> state{warp - ptx::kWarpgroupWarps};
    shared.scheduler.for_each_work(
        [&](const WorkTile& work) { Consumer<Config>(params, shared, state, work).run(); });
    Config::Staging::wait_until_sent();
    return;
  }
  ptx::setmaxnreg_dec<Config::kProducerRegisters>();
  if (warp == 0) {
    produce(params, shared);
  } else if (warp == 3 && (Config::kLists || ptx::elect_one())) {
    const Worker worker{static_cast<int>(blockIdx.x), Config::kConsumers * ptx::kWgmmaRows,
                        cuda::kMaxSummedKeys / kBlockKeys};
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
  with_half_type(params.results.out.dtype, [&]<class Out>(Out) {
    is_float8(params.problem.q.dtype)
        ? launch_config<Config<Out, Float8E4M3, kVariant, kScores>>(params, stream)
        : launch_config<Config<Out, Out, kVariant, kScores>>(params, stream);
  });
}

template void launch_forward<SOFTFUSE_VARIANT, Scores::SOFTFUSE_SCORES>(const Params&, void*);

}  // namespace softfuse::sm90::eight_bit
