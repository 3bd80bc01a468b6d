// The KV source for an FP8 cache with a scale for each token. Warps 0 and 1 load the keys and the
// values into pipelines of their own, and a second producer warpgroup dequantises them.
#pragma once

#include "arch/sm90/attention/producer.cuh"
#include "arch/sm90/attention/sources/scaled_walk.cuh"
#include "arch/sm90/tile/scaled_tile.cuh"

namespace softfuse::sm90 {

struct ScaledPageSource : KvSource, PagedKv {
  static constexpr int kKvBytes = 1;
  static constexpr int kProducerWarpgroups = 2;
  static constexpr int kExtraRegisters = 4;
  static constexpr int kWarps = KvSource::kWarps + ptx::kWarpgroupWarps;
  static constexpr int kKeyFillers = ptx::kWarpgroupWarps / 2;
  static constexpr int kValueFillers = kKeyFillers;

  // The second of each pair is for the keys.
  template <class Config>
  struct Storage {
    static constexpr ForwardShape kShape = Config::kShape;
    using Chunk = tile::ScaledTile<kShape.fp8_keys, kShape.dim>;

    SOFTFUSE_DEVICE void init_barriers() {
      for (auto& pipeline : pipelines) pipeline.init(kKeyFillers);
    }

    Chunk chunks[2][kShape.fp8_stages];
    tile::Pipeline<kShape.fp8_stages> pipelines[2];
  };

  static SOFTFUSE_DEVICE void produce(auto producer) {
    producer.for_each_tile([&](const WorkTile& work) { producer.load_queries(work); });
  }

  template <class Config>
  static SOFTFUSE_DEVICE void supply(const ForwardParams& params, SharedStorage<Config>& shared,
                                     int warp) {
    using Walk = ScaledWalk<Config, typename Storage<Config>::Chunk>;
    const bool for_keys = warp == 0;
    if (params.pages_take_boxes) ptx::prefetch_tensormap(for_keys ? params.keys : params.values);
    Walk walk(params, for_keys);
    tile::ProducerPlace stage = shared.kv.pipelines[for_keys].place();
    shared.scheduler.for_each_work([&](const WorkTile& work) {
      walk.start_tile(work);
      const int chunks = ptx::uniform(work.blocks.count) * Walk::kBlockChunks;
      const int asks_at = max(chunks - Config::blocks_ahead(work) * Walk::kBlockChunks, 0);
#pragma unroll 1
      for (int chunk = 0; chunk < chunks; ++chunk, stage.advance()) {
        if (for_keys && chunk == asks_at) shared.scheduler.request_by_warp();
        walk.start_copy(chunk, shared.kv.chunks[for_keys][stage.index()], stage);
      }
    });
    ptx::cp_async_wait_all();
  }

  // The second warpgroup's role. Two warps share each chunk, and all four run the same
  // instructions.
  template <class Config>
  static SOFTFUSE_DEVICE void convert(const ForwardParams& params, SharedStorage<Config>& shared,
                                      int warp) {
    constexpr ForwardShape kShape = Config::kShape;
    constexpr int kOwnRows = kShape.fp8_keys / kKeyFillers;
    const AttentionProblem& problem = params.problem;
    const bool for_keys = warp < kKeyFillers;
    const int own_row = warp % kKeyFillers * kOwnRows;
    auto& fp8_pipeline = shared.kv.pipelines[for_keys];
    tile::PipelineState<kShape.fp8_stages> fp8_state;
    tile::ProducerPlace stage =
        for_keys ? shared.key_pipeline.place() : shared.value_pipeline.place();
    shared.scheduler.for_each_work([&](const WorkTile& work) {
      const Range words = words_of(for_keys ? problem.k : problem.v, ptx::uniform(work.kv_head),
                                   for_keys ? problem.dim : problem.dim_v);
      for (int blocks = ptx::uniform(work.blocks.count); blocks > 0; --blocks, stage.advance()) {
        auto& wide = (for_keys ? &shared.keys[0] : &shared.values[0])[stage.index()];
        ptx::Mbarrier& full_barrier = stage.acquire();
#pragma unroll 1
        for (int row = own_row; row < Config::kBlockKeys; row += kShape.fp8_keys) {
          const auto& chunk = shared.kv.chunks[for_keys][fp8_state.index];
          fp8_pipeline.wait(fp8_state);
          problem.k.dtype == DType::kFloat8E4M3
              ? chunk.template dequantise<Float8E4M3, kOwnRows>(own_row, words, wide, row)
              : chunk.template dequantise<Float8E5M2, kOwnRows>(own_row, words, wide, row);
          __syncwarp();
          fp8_pipeline.release_and_advance(fp8_state);
        }
        ptx::fence_proxy_async();
        full_barrier.arrive_by_warp();
      }
    });
  }
};

}  // namespace softfuse::sm90
