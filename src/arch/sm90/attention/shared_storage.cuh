// The shared memory through which a forward kernel's warpgroups talk.
#pragma once

#include <array>

#include "arch/sm90/attention/config.cuh"
#include "arch/sm90/tile/gather.cuh"
#include "arch/sm90/tile/pipeline.cuh"

namespace softfuse::sm90 {

// What a page loader has looked up. Its registers are too few to hold them.
union Places {
  KeyPlace spans[ptx::kWarpThreads];
  tile::RowList rows;
};

// FP8 keys and values, between the loader and the wideners.
template <class Config, int kStages = Config::kShape.fp8_stages>
struct NarrowQueues {
  static constexpr ForwardShape kShape = Config::kShape;

  SOFTFUSE_DEVICE void init_barriers() {
    for (auto& pipeline : pipelines) pipeline.init(1);
  }

  tile::NarrowTile<kShape.fp8_keys, kShape.dim> keys[kStages];
  tile::NarrowTile<kShape.fp8_keys, kShape.dim_v> values[kStages];
  tile::Pipeline<kStages> pipelines[2];
};
template <class Config>
struct NarrowQueues<Config, 0> {
  SOFTFUSE_DEVICE void init_barriers() {}
};

// The scheduler fills the work ring when whoever brings the keys wants work. The loader fills the
// rings of queries, one for each 64 rows; it, the page loaders or the converters fill those of
// keys and values. Every consumer warp releases keys and values, and every warp that has a role,
// but the scheduler, releases work.
template <class Config>
struct SharedStorage {
  static constexpr ForwardShape kShape = Config::kShape;
  static constexpr int kConsumerWarps = Config::kConsumers * ptx::kWarpgroupWarps;

  SOFTFUSE_DEVICE void init_barriers() {
    work_pipeline.init(kConsumerWarps + (Config::kIsPaged || Config::kIsTf32 ? 3 : 1));
    wants_work.init(1);
    key_pipeline.init(kConsumerWarps);
    value_pipeline.init(kConsumerWarps, Config::kIsTf32 ? kTransposers : 1);
    if constexpr (Config::kIsTf32) {
      for (ptx::Mbarrier& barrier : values_landed) barrier.init(1);
    }
    for (auto& pipeline : query_pipelines) pipeline.init(kShape.value_parts * ptx::kWarpgroupWarps);
    narrow.init_barriers();
    ptx::fence_mbarrier_init();
  }

  SOFTFUSE_DEVICE void broadcast(tile::PipelineState<Config::kWorkStages> state) {
    work_pipeline.full_barrier(state).arrive();
  }

  // By a whole warp of the producers.
  template <class Use>
  SOFTFUSE_DEVICE void for_each_tile(Use use) {
    for (uint32_t tiles = 0;; ++tiles) {
      const auto state = tile::PipelineState<Config::kWorkStages>::after(tiles);
      work_pipeline.wait(state);
      if (ptx::uniform(work[state.index].is_end())) return;
      use(work[state.index]);
      __syncwarp();
      work_pipeline.release(state);
      __syncwarp();
    }
  }

  typename Config::QueryTile queries[Config::kRowGroups][kShape.query_stages];
  typename Config::KeyTile keys[kShape.key_stages];
  typename Config::ValueTile values[kShape.value_stages];
  std::array<typename Config::Staging, Config::kStagesInQueryTile ? 0 : kConsumerWarps> staging;
  NarrowQueues<Config> narrow;
  Places places[2];
  WorkTileWithSinks work[Config::kWorkStages];

  tile::Pipeline<kShape.query_stages> query_pipelines[Config::kRowGroups];
  tile::Pipeline<kShape.key_stages> key_pipeline;
  tile::Pipeline<kShape.value_stages> value_pipeline;
  tile::Pipeline<Config::kWorkStages> work_pipeline;
  ptx::Mbarrier wants_work;
  ptx::Mbarrier values_landed[kShape.value_stages];  // For the transposers
};

// Where one party stands in each ring.
template <class Config>
struct PipelineStates {
  tile::PipelineState<Config::kShape.query_stages> queries;
  tile::PipelineState<Config::kShape.key_stages> keys;
  tile::PipelineState<Config::kShape.value_stages> values;
  tile::PipelineState<Config::kWorkStages> work;
};

}  // namespace softfuse::sm90
