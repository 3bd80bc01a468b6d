// The KV source for an FP8 cache. Warp 2 loads its rows, and wgmma takes the keys as they land.
// Warps 0 and 1 transpose the values.
#pragma once

#include "arch/sm90/attention/sources/pages.cuh"
#include "arch/sm90/attention_8bit/queries.cuh"
#include "arch/sm90/attention_8bit/transpose.cuh"

namespace softfuse::sm90::eight_bit {

struct CacheSource : PagedKv {
  static constexpr int kWarps = 3;
  static constexpr int kValueFillers = 2;
  static constexpr int kKvBytes = 1;

  template <class Config>
  struct Storage {
    static constexpr Shape kShape = Config::kShape;
    template <int kColumns>
    using Rows =
        tile::SharedTile<Float8E4M3, Config::kBlockKeys, round_up(kColumns, kPanelRowBytes)>;
    using KeyTile = Rows<kShape.dim>;
    using ValueTile = ByteTile<kShape.dim_v, Config::kBlockKeys>;
    static constexpr int kKeyReaders = Config::kLoadsValues ? 0 : kValueFillers;

    SOFTFUSE_DEVICE void init_barriers() { pipeline.init(kValueFillers); }

    std::conditional_t<Config::kLoadsValues, Rows<kShape.dim_v>, std::byte>
        values[max(kShape.page_stages, 1)];
    Places places[2];
    tile::Pipeline<max(kShape.page_stages, 1)> pipeline;
  };

  static SOFTFUSE_DEVICE constexpr int box_columns(int /*columns*/) { return kPanelRowBytes; }

  // The keys' scale goes into the queries, and the values' into the epilogue.
  static SOFTFUSE_DEVICE constexpr float scale_of(const auto& /*block*/) { return 1; }
  static SOFTFUSE_DEVICE void fence_scale() {}

  template <class Config>
  static SOFTFUSE_DEVICE void supply(const Params& params, SharedStorage<Config>& shared,
                                     int warp) {
    if (warp == kValueFillers) {
      params.pages_take_offsets ? load<true>(params, shared) : load<false>(params, shared);
    } else if constexpr (Config::kLoadsValues) {
      transpose_values(params, shared, shared.kv.values, shared.kv.pipeline, warp);
    } else {
      transpose_values(params, shared, shared.keys, shared.key_pipeline, warp);
    }
  }

  template <bool kListsRows, class Config>
  static SOFTFUSE_DEVICE void load(const Params& params, SharedStorage<Config>& shared) {
    PageProducer keys(params, shared, true, shared.keys);
    if constexpr (Config::kLoadsValues) {
      PageProducer values(params, shared, false, shared.kv.values);
      tile::ProducerPlace of_keys = shared.key_pipeline.place();
      tile::ProducerPlace of_values = shared.kv.pipeline.place();
      shared.scheduler.for_each_work([&](const WorkTile& work) {
#pragma unroll 1
        for (int block = 0, end = keys.count_chunks(work); block < end; ++block) {
          keys.template load_chunk<kListsRows>(work, block, end, of_keys);
          values.template load_chunk<kListsRows>(work, block, end, of_values);
          of_keys.advance();
          of_values.advance();
        }
      });
      ptx::cp_async_wait_all();
    } else {
      keys.template run<kListsRows>(shared.key_pipeline.place());
    }
  }

  template <class Config, int kStages>
  static SOFTFUSE_DEVICE void transpose_values(const Params& params, SharedStorage<Config>& shared,
                                               const auto& blocks,
                                               tile::Pipeline<kStages>& pipeline, int warp) {
    tile::PipelineState<kStages> from;
    tile::PipelineState<Config::kShape.value_stages> to;
    shared.scheduler.for_each_work([&](const WorkTile& work) {
      if (warp == 0) prefetch_queries(params.problem, work);
#pragma unroll 1
      for (int left = ptx::uniform(work.blocks.count); left > 0; --left, to.advance()) {
        shared.value_pipeline.acquire(to);
        pipeline.wait(from);
        transpose<kValueFillers>(blocks[from.index], shared.values[to.index], warp);
        __syncwarp();
        pipeline.release_and_advance(from);
        ptx::fence_proxy_async();
        shared.value_pipeline.commit(to);
      }
    });
  }
};

}  // namespace softfuse::sm90::eight_bit
