// The producer: one warp that keeps the pipelines of keys and of queries full through TMA.
#pragma once

#include "arch/sm90/attention_backward/row_runs.cuh"
#include "arch/sm90/attention_backward/shared_storage.cuh"
#include "arch/sm90/bias_box.h"

namespace softfuse::backward::fused {

template <class Config>
class Producer {
 public:
  SOFTFUSE_DEVICE Producer(const Params& params, SharedStorage<Config>& shared)
      : params_(params), shared_(shared) {
    const auto prefetch = [](auto&, const CUtensorMap& map) { ptx::prefetch_tensormap(map); };
    for_each_operand(shared.stages[0], params.queries, prefetch);
    for_each_operand(shared.keys[0], params.keys, prefetch);
  }

  SOFTFUSE_DEVICE void run() {
    shared_.scheduler.template for_each_work<Config::kLists && Config::kIsPair>(
        [&](const Work& work) {
          const int steps = work.steps();
          if (steps == 0) shared_.scheduler.request_by_warp();
          const int notice_steps = kNoticeSteps + (Config::kLists ? params_.listing_steps : 0);
          for_each_step<Config>(work, [&](Step step) {
            // The last tile's keys are in use until its end.
            constexpr bool kKeysWait = Config::kShape.key_stages == 1;
            if (step.index == 0) kKeysWait ? prefetch_keys(work) : load_keys(work);
            load_queries(work, step.block, step.head);
            if constexpr (Config::kStagesBias) load_bias(work, step);
            if (step.index == 0 && kKeysWait) load_keys(work);
            if (step.index == max(steps - notice_steps, 0)) shared_.scheduler.request_by_warp();
          });
        });
  }

 private:
  // The next tile is fetched once the step that is this far from the end is on its way. No sooner,
  // or a CTA with short tiles would take several at once.
  static constexpr int kNoticeSteps = 3;

  // Calls `use(tile, map)` for this CTA's operands of one side.
  static SOFTFUSE_DEVICE void for_each_operand(auto& tiles, const SideMaps& maps, auto use) {
    use(tiles.first, Config::kIsPair && ptx::rank_in_pair() == 1 ? maps.second : maps.first);
    if constexpr (!Config::kIsPair) use(tiles.second, maps.second);
  }

  SOFTFUSE_DEVICE void prefetch_keys(const Work& work) const {
    for_each_operand(shared_.keys[0], params_.keys, [&]<class Tile>(Tile&, const CUtensorMap& map) {
      tile::prefetch_rows<Tile>(map, own_run(work, kTileKeys));
    });
  }

  SOFTFUSE_DEVICE void load_keys(const Work& work) {
    ptx::Mbarrier& full_barrier = shared_.key_pipeline.acquire(keys_);
    if (ptx::elect_one()) {
      full_barrier.arrive_expect_tx(sizeof(shared_.keys[0]));
      for_each_operand(shared_.keys[keys_.index], params_.keys,
                       [&](auto& tile, const CUtensorMap& map) {
                         tile::start_loading(tile, map, own_run(work, kTileKeys), full_barrier,
                                             ptx::Reuse::kOnce);
                       });
    }
    __syncwarp();
    keys_.advance();
  }

  SOFTFUSE_DEVICE void load_queries(const Work& work, int block, int head) {
    auto& stage = shared_.stages[queries_.index];
    auto& stats = shared_.stats[queries_.index];
    const tile::RowRun run = other_run<Config::kLists>(work, block, head, Config::kQueries);
    ptx::Mbarrier& full_barrier = shared_.query_pipeline.acquire(queries_);
    if (ptx::elect_one()) {
      full_barrier.arrive_expect_tx(sizeof(stage) + sizeof(stats));
      for_each_operand(stage, params_.queries, [&](auto& tile, const CUtensorMap& map) {
        tile::start_loading(tile, map, run, full_barrier, ptx::Reuse::kOften);
      });
      ptx::bulk_load(
          params_.stats_of(head, work.query_block<Config::kLists>(block, Config::kQueries)),
          sizeof(stats), ptx::shared_address(stats), full_barrier);
    }
    __syncwarp();
    queries_.advance();
  }

  SOFTFUSE_DEVICE void load_bias(const Work& work, Step step) {
    const sm90::BiasBox box(params_.problem.modifier.bias, 1, Config::kQueries);
    const tile::RowRun run = other_run<true>(work, step.block, step.head, Config::kQueries);
    const int first_key = work.rows.end - kTileKeys + sm90::bias_lead(params_.problem, true);
#pragma unroll 1
    for (int consumer = 0; consumer < kConsumers; ++consumer) {
      ptx::Mbarrier& full_barrier = shared_.bias_pipelines[consumer].acquire(bias_);
      if (ptx::elect_one()) {
        full_barrier.arrive_expect_tx(box.rows() * kPanelRowBytes);
        ptx::tma_load(params_.bias,
                      run.after(Config::kQueries - box.queries)
                          .origin(first_key + consumer * ptx::kWgmmaRows),
                      shared_.bias[bias_.index].panel_address(consumer, 0), full_barrier,
                      ptx::cache_policy(ptx::Reuse::kUsual));
      }
      __syncwarp();
    }
    bias_.advance();
  }

  const Params& params_;
  SharedStorage<Config>& shared_;
  tile::PipelineState<Config::kShape.key_stages> keys_;
  tile::PipelineState<Config::kShape.stages> queries_;
  tile::PipelineState<max(Config::kShape.bias_stages, 1)> bias_;
};

}  // namespace softfuse::backward::fused
