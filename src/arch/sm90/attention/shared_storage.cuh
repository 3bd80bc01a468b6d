// The shared memory through which a forward kernel's warpgroups talk.
#pragma once

#include <array>

#include "arch/sm90/attention/config.cuh"
#include "arch/sm90/tile/gather.cuh"
#include "arch/sm90/tile/scheduler.cuh"

namespace softfuse::sm90 {

// What a page producer has looked up. Its registers are too few to hold them.
union Places {
  KeyPlace spans[ptx::kWarpThreads];
  tile::RowList rows;
};

// FP8 keys and values, between the producer and the converters that widen them.
template <class Config, int kStages = Config::kShape.fp8_stages>
struct Fp8Pipelines {
  static constexpr ForwardShape kShape = Config::kShape;

  SOFTFUSE_DEVICE void init_barriers() {
    for (auto& pipeline : pipelines) pipeline.init(1);
  }

  tile::Fp8Tile<kShape.fp8_keys, kShape.dim> keys[kStages];
  tile::Fp8Tile<kShape.fp8_keys, kShape.dim_v> values[kStages];
  tile::Pipeline<kStages> pipelines[2];
};
template <class Config>
struct Fp8Pipelines<Config, 0> {
  SOFTFUSE_DEVICE void init_barriers() {}
};

// The scheduler fills the work pipeline when whoever brings the keys wants work. The producer fills
// the pipelines of queries, one for each 64 rows; it, the page producers or the converters fill
// those of keys and values. Every consumer warp releases keys and values, and every warp that has a
// role, but the scheduler, releases work.
template <class Config>
struct SharedStorage {
  static constexpr ForwardShape kShape = Config::kShape;
  static constexpr int kConsumerWarps = Config::kConsumers * ptx::kWarpgroupWarps;

  SOFTFUSE_DEVICE void init_barriers() {
    scheduler.init(1, kConsumerWarps + (Config::kIsPaged || Config::kIsTf32 ? 3 : 1));
    key_pipeline.init(kConsumerWarps);
    value_pipeline.init(kConsumerWarps, Config::kIsTf32 ? kTransposers : 1);
    if constexpr (Config::kIsTf32) {
      for (ptx::Mbarrier& barrier : values_landed) barrier.init(1);
    }
    for (auto& pipeline : query_pipelines) pipeline.init(kShape.value_parts * ptx::kWarpgroupWarps);
    fp8.init_barriers();
    ptx::fence_mbarrier_init();
  }

  typename Config::QueryTile queries[Config::kRowGroups][kShape.query_stages];
  typename Config::KeyTile keys[kShape.key_stages];
  typename Config::ValueTile values[kShape.value_stages];
  std::array<typename Config::Staging, Config::kStagesInQueryTile ? 0 : kConsumerWarps> staging;
  Fp8Pipelines<Config> fp8;
  Places places[2];
  tile::Scheduler<WorkTileWithSinks, Config::kWorkStages, /*kSpansCluster=*/false> scheduler;

  tile::Pipeline<kShape.query_stages> query_pipelines[Config::kRowGroups];
  tile::Pipeline<kShape.key_stages> key_pipeline;
  tile::Pipeline<kShape.value_stages> value_pipeline;
  ptx::Mbarrier values_landed[kShape.value_stages];  // For the converters that transpose
};

// One warp's state in each pipeline.
template <class Config>
struct PipelineStates {
  tile::PipelineState<Config::kShape.query_stages> queries;
  tile::PipelineState<Config::kShape.key_stages> keys;
  tile::PipelineState<Config::kShape.value_stages> values;
  tile::PipelineState<Config::kWorkStages> work;
};

}  // namespace softfuse::sm90
