// The KV source for tensors. Warp 0 loads the blocks that quantise.cu has written.
#pragma once

#include "arch/sm90/attention_8bit/queries.cuh"

namespace softfuse::sm90::eight_bit {

template <int kRows, int kWidth>
struct ScaledTile : ByteTile<kRows, kWidth> {
  static constexpr int kLoadedBytes = block_bytes(kRows * kWidth / kBlockKeys);

  float scale;
};

struct CopySource : TensorKv {
  static constexpr int kWarps = 1;  // Those that have a role
  static constexpr int kValueFillers = 1;

  template <class Config>
  struct Storage {
    using KeyTile = ScaledTile<kBlockKeys, Config::kShape.dim>;
    using ValueTile = ScaledTile<Config::kShape.dim_v, kBlockKeys>;
    static constexpr int kKeyReaders = 0;  // Beside the consumers

    SOFTFUSE_DEVICE void init_barriers() {}
  };

  static SOFTFUSE_DEVICE float scale_of(const auto& block) { return block.scale; }
  // Between that read and the release of its stage, which a bulk copy then refills.
  static SOFTFUSE_DEVICE void fence_scale() { ptx::fence_proxy_async(); }

  template <class Config>
  static SOFTFUSE_DEVICE void supply(const Params& params, SharedStorage<Config>& shared,
                                     int /*warp*/) {
    tile::PipelineState<Config::kShape.key_stages> keys;
    tile::PipelineState<Config::kShape.value_stages> values;
    shared.scheduler.for_each_work([&](const WorkTile& work) {
      prefetch_queries(params.problem, work);
      const int last = ptx::uniform(work.blocks.count) - 1;
      const int notice = min(last, Config::blocks_ahead(work) - 1);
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

  static SOFTFUSE_DEVICE void load(const std::byte* block, auto& stages, auto& pipeline,
                                   auto& state) {
    ptx::Mbarrier& full_barrier = pipeline.acquire(state);
    if (ptx::elect_one()) {
      full_barrier.arrive_expect_tx(stages[0].kLoadedBytes);
      ptx::bulk_load(block, stages[0].kLoadedBytes, stages[state.index].address(), full_barrier);
    }
    __syncwarp();
    state.advance();
  }
};

}  // namespace softfuse::sm90::eight_bit
