// How the producer's warps bring the keys, which are the values too.
#pragma once

#include "arch/sm90/attention/sources/fp8_pages.cuh"
#include "arch/sm90/attention_mla/config.cuh"

namespace softfuse::sm90::mla {

// Calls `load(work, how many of its blocks came before, the block's stage)`.
template <bool kTakesTurns, class Config>
SOFTFUSE_DEVICE void for_each_block(SharedStorage<Config>& shared, int warp, auto load) {
  uint32_t done = 0;
  shared.scheduler.for_each_work([&](const WorkTile& work) {
    const int blocks = ptx::uniform(work.blocks.count);
#pragma unroll 1
    for (int block = 0; block < blocks; ++block, ++done) {
      if (kTakesTurns && done % 2 != warp) continue;
      if (block == max(blocks - Config::blocks_ahead(work), 0)) shared.scheduler.request_by_warp();
      load(work, block, tile::PipelineState<Config::kRow.key_stages>::after(done));
    }
  });
}

// Warp 2 loads the queries. One warp keeps up with TMA, but gathered blocks take two, in turns.
struct Pages : PageSource {
  template <class Config>
  static SOFTFUSE_DEVICE void supply(const ForwardParams& params, SharedStorage<Config>& shared,
                                     int warp) {
    if (params.pages_take_offsets) return load<true>(params, shared, warp);
    if (warp == 0) return load<false>(params, shared, warp);
    shared.scheduler.for_each_work([](const WorkTile&) {});
  }

  template <bool kListsRows, class Config>
  static SOFTFUSE_DEVICE void load(const ForwardParams& params, SharedStorage<Config>& shared,
                                   int warp) {
    if (params.pages_take_boxes) ptx::prefetch_tensormap(params.keys);
    PageWalk<Config, typename Config::KeyTile> walk(params, shared.kv.places[warp],
                                                    /*for_keys=*/true);
    for_each_block<kListsRows>(shared, warp, [&](const WorkTile& work, int block, auto state) {
      if constexpr (kListsRows) {
        walk.start_listed_copy(work, block, shared.keys[state.index], shared.key_pipeline, state);
      } else {
        walk.start_copy(work, block, shared.keys[state.index], shared.key_pipeline, state);
      }
    });
    ptx::cp_async_wait_all();
  }
};

// Warp 2 loads the queries and the FP8 rows. Warps 0 and 1 each widen half of a block's.
struct Fp8Pages : Fp8PageSource {
  template <class Config>
  struct Storage {
    SOFTFUSE_DEVICE void init_barriers() { pipeline.init(2); }

    tile::Fp8Tile<Config::kBlockKeys, kDim> keys[Config::kRow.fp8_stages];
    tile::Pipeline<Config::kRow.fp8_stages> pipeline;
    Places places[2];
  };

  static SOFTFUSE_DEVICE void produce(auto producer) {
    producer.params.pages_take_offsets ? load<true>(producer) : load<false>(producer);
  }

  template <bool kListsRows, class Config>
  static SOFTFUSE_DEVICE void load(Producer<Config>& producer) {
    auto& fp8 = producer.shared.kv;
    PageProducer keys(producer.params, producer.shared, /*for_keys=*/true, fp8.keys, fp8.pipeline);
    tile::PipelineState<Config::kRow.fp8_stages> state;
    producer.for_each_tile([&](const WorkTile& work) {
#pragma unroll 1
      for (int block = 0, end = keys.count_chunks(work); block < end; ++block, state.advance()) {
        keys.template load_chunk<kListsRows>(work, block, end, state);
        if (block == min(Config::kRow.fp8_stages, end) - 1) producer.load_queries(work);
      }
    });
    ptx::cp_async_wait_all();
  }

  template <class Config>
  static SOFTFUSE_DEVICE void supply(const ForwardParams& params, SharedStorage<Config>& shared,
                                     int warp) {
    constexpr int kOwnRows = Config::kBlockKeys / 2;
    constexpr int kColumns = fp8_panel_columns(kDim);
    using OwnPanel = tile::Fp8Tile<kOwnRows, kColumns>;
    convert_blocks(shared, shared.key_pipeline, [&](auto state, uint32_t done) {
      const auto fp8_state = tile::PipelineState<Config::kRow.fp8_stages>::after(done);
      const auto* const narrow =
          reinterpret_cast<const OwnPanel*>(&shared.kv.keys[fp8_state.index]) + warp;
      auto* const wide = reinterpret_cast<tile::SharedTile<Float16, Config::kBlockKeys, kColumns>*>(
          &shared.keys[state.index]);
      shared.key_pipeline.acquire(state);
      shared.kv.pipeline.wait(fp8_state);
#pragma unroll 1
      for (int panel = 0; panel < kDim / kColumns; ++panel) {
        params.problem.k.dtype == DType::kFloat8E4M3
            ? narrow[2 * panel].template widen<Float8E4M3>(wide[panel], warp * kOwnRows)
            : narrow[2 * panel].template widen<Float8E5M2>(wide[panel], warp * kOwnRows);
      }
      __syncwarp();
      shared.kv.pipeline.release(fp8_state);
      __syncwarp();
    });
  }
};

}  // namespace softfuse::sm90::mla
