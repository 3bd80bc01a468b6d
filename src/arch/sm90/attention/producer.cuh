// The producer: one warp that keeps the pipelines of queries full through TMA, and those of keys
// and values unless they have page producers of their own. One lane would do, but a whole warp can
// keep its state in uniform registers.
#pragma once

#include "arch/sm90/attention/page_producer.cuh"
#include "arch/sm90/attention/params.h"
#include "arch/sm90/attention/shared_storage.cuh"

namespace softfuse::sm90 {

template <class Config>
class Producer {
 public:
  SOFTFUSE_DEVICE Producer(const ForwardParams& params, SharedStorage<Config>& shared)
      : params_(params), shared_(shared) {}

  SOFTFUSE_DEVICE void run() {
    ptx::prefetch_tensormap(params_.prefill_queries);
    if constexpr (Config::kSource == Source::kTensor) {
      ptx::prefetch_tensormap(params_.keys);
      ptx::prefetch_tensormap(params_.values);
      for_each_tile([&](const WorkTile& work) { load_blocks(work); });
    } else if constexpr (Config::kSource == Source::kPages) {
      for_each_tile([&](const WorkTile& work) { load_queries(work); });
    } else {
      params_.pages_take_offsets ? load_fp8_pages<true>() : load_fp8_pages<false>();
    }
  }

 private:
  SOFTFUSE_DEVICE void for_each_tile(auto load) {
    shared_.scheduler.for_each_work([&](WorkTileWithSinks& work) {
      if (work.has_sinks(params_.problem)) add_sinks(work);
      load(work);
    });
  }

  // The queries' mbarriers cover them too.
  SOFTFUSE_DEVICE void add_sinks(WorkTileWithSinks& work) const {
    for (int first = 0; first < ptx::uniform(work.heads); first += ptx::kWarpThreads) {
      const int head = work.first_head + min(first + ptx::lane(), work.heads - 1);
      work.sinks[first + ptx::lane()] = params_.problem.sink(work.sequence.kind, head);
    }
    __syncwarp();
  }

  // Chunks alternate, so that neither pipeline has free stages while the warp waits for the other.
  template <bool kListsRows>
  SOFTFUSE_DEVICE void load_fp8_pages() {
    auto& fp8 = shared_.fp8;
    PageProducer keys(params_, shared_, true, fp8.keys, fp8.pipelines[true]);
    PageProducer values(params_, shared_, false, fp8.values, fp8.pipelines[false]);
    tile::PipelineState<Config::kShape.fp8_stages> state;
    for_each_tile([&](const WorkTile& work) {
#pragma unroll 1
      for (int chunk = 0, end = keys.count_chunks(work); chunk < end; ++chunk, state.advance()) {
        keys.template load_chunk<kListsRows>(work, chunk, end, state);
        if (chunk == 0) load_queries(work);
        values.template load_chunk<kListsRows>(work, chunk, end, state);
      }
    });
    ptx::cp_async_wait_all();
  }

  SOFTFUSE_DEVICE void load_blocks(const WorkTile& work) {
    const int first = work.blocks.count - 1;
    for (int block = first; block >= 0; --block) {
      if (block == min(first, Config::kBlocksAhead - 1) && ptx::elect_one())
        shared_.scheduler.request();
      const tile::RowRun run =
          work.key_run(params_.problem.batch, work.blocks.keys_of(block, Config::kBlockKeys),
                       Config::kBlockKeys);
      load_next(shared_.keys, shared_.key_pipeline, states_.keys, params_.keys, run,
                work.key_reuse);
      if (block == first) load_queries(work);
      if constexpr (Config::kIsTf32) {
        load_for_transposers(run, work.key_reuse);
      } else {
        load_next(shared_.values, shared_.value_pipeline, states_.values, params_.values, run,
                  work.key_reuse);
      }
    }
  }

  SOFTFUSE_DEVICE void load_for_transposers(tile::RowRun run, ptx::Reuse reuse) {
    auto& values = shared_.values[states_.values.index];
    ptx::Mbarrier& landed = shared_.values_landed[states_.values.index];
    shared_.value_pipeline.acquire(states_.values);
    if (ptx::elect_one()) {
      landed.arrive_expect_tx(sizeof(values));
      values.start_loading(params_.values, run, landed, reuse);
    }
    __syncwarp();
    states_.values.advance();
  }

  SOFTFUSE_DEVICE tile::RowRun query_run(const WorkTile& work, int group) const {
    const int first_row = Config::first_row_of(group * ptx::kWarpgroupWarps, work.rotation);
    return work.query_run(params_.problem.batch, Config::kRowGroups * ptx::kWgmmaRows - first_row);
  }

  SOFTFUSE_DEVICE void load_queries(const WorkTile& work) {
#pragma unroll 1
    for (int group = 0; group < Config::kRowGroups; ++group) {
      tile::load_rows(shared_.queries[group][states_.queries.index], work.query_map(params_),
                      query_run(work, group),
                      shared_.query_pipelines[group].acquire(states_.queries), ptx::Reuse::kOnce);
    }
    states_.queries.advance();
  }

  template <class Tile, int kStages>
  static SOFTFUSE_DEVICE void load_next(Tile (&tiles)[kStages], tile::Pipeline<kStages>& pipeline,
                                        tile::PipelineState<kStages>& state, const CUtensorMap& map,
                                        tile::RowRun run, ptx::Reuse reuse) {
    tile::load_rows(tiles[state.index], map, run, pipeline.acquire(state), reuse);
    state.advance();
  }

  const ForwardParams& params_;
  SharedStorage<Config>& shared_;
  PipelineStates<Config> states_;
};

}  // namespace softfuse::sm90
