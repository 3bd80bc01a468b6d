// The shared memory through which a forward kernel's warpgroups talk.
#pragma once

#include "arch/sm90/attention/config.cuh"
#include "arch/sm90/tile/scheduler.cuh"

namespace softfuse::sm90 {

// The scheduler fills the work pipeline when whoever brings the keys wants work. The producer fills
// the pipelines of queries, one for each 64 rows; the KV source fills
// those of keys and values. Every consumer warp releases keys and values, and every warp that has a
// role, but the scheduler, releases work.
template <class Config>
struct SharedStorage {
  static constexpr ForwardShape kShape = Config::kShape;
  static constexpr int kConsumerWarps = Config::kConsumers * ptx::kWarpgroupWarps;

  SOFTFUSE_DEVICE void init_barriers() {
    scheduler.init(1, kConsumerWarps + Config::kWarps);

    key_pipeline.init(kConsumerWarps, Config::kKeyFillers);
    value_pipeline.init(kConsumerWarps, Config::kValueFillers);
    for (auto& pipeline : query_pipelines) pipeline.init(kShape.value_parts * ptx::kWarpgroupWarps);
    kv.init_barriers();
    ptx::fence_mbarrier_init();
  }

  typename Config::QueryTile queries[Config::kRowGroups][kShape.query_stages];
  typename Config::KeyTile keys[kShape.key_stages];
  typename Config::ValueTile values[kShape.value_stages];
  std::array<typename Config::Staging, Config::kStagesInQueryTile ? 0 : kConsumerWarps> staging;
  typename Config::template Storage<Config> kv;
  tile::Scheduler<WorkTileWithSinks, Config::kWorkStages, /*kSpansCluster=*/false> scheduler;

  tile::Pipeline<kShape.query_stages> query_pipelines[Config::kRowGroups];
  tile::Pipeline<kShape.key_stages> key_pipeline;
  tile::Pipeline<kShape.value_stages> value_pipeline;
};

// One warp's state in each pipeline.
template <class Config>
struct PipelineStates {
  tile::PipelineState<Config::kShape.query_stages> queries;
  tile::PipelineState<Config::kShape.key_stages> keys;
  tile::PipelineState<Config::kShape.value_stages> values;
  tile::PipelineState<Config::kWorkStages> work;
  tile::PipelineState<1> bias;
};

}  // namespace softfuse::sm90
