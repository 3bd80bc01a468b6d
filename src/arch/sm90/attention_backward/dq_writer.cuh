// A dQ writer: one warp that takes a consumer's dQ tiles to the accumulator in global memory.
//
// The first tile of keys to be fetched stores a dQ tile, so the accumulator needs no clearing, and
// the others add to it. For the same bits on every run, they too keep the order of fetching. A
// block's even dQ tiles go together, and so do its odd ones.
//
// It has one step's time for all its waits, each of which takes hundreds of clocks.
#pragma once

#include "arch/sm90/attention_backward/shared_storage.cuh"

namespace softfuse::backward::fused {

template <class Config>
class DqWriter {
 public:
  SOFTFUSE_DEVICE DqWriter(const Params& params, SharedStorage<Config>& shared, int consumer)
      : params_(params), shared_(shared), consumer_(consumer) {}

  SOFTFUSE_DEVICE void run() {
    shared_.scheduler.for_each_work([&](const Work& work) {
      if (Config::kIsPair && ptx::rank_in_pair() == 1) return;
      const int first_query_block = ptx::uniform(work.first_query_block);
      const Range already_stored = uniform(work.blocks.visited_before);
      int ready_steps = 0;
      for_each_step(work, [&](int step, int block, int head) {
        const bool adds = already_stored.contains(block);
        while (adds && step >= ready_steps) ready_steps = step + count_ready(work, step);
        const int first = Config::first_dq_tile(consumer_, step);
        const int64_t index =
            params_.sums.dq_tile_index(params_, head, first_query_block + block, 0);
#pragma unroll 1
        for (int dq_tile = first; dq_tile < Config::kDqTiles; dq_tile += kConsumers) {
          send(params_.sums.dq_accum + (index + dq_tile) * kDqTileFloats, adds);
        }
        if ((params_.is_deterministic || !adds) && ptx::elect_one()) {
          ptx::bulk_wait();
          ptx::set_after_stores(params_.sums.tiles_added[index + first], work.tile + 1);
        }
        __syncwarp();
      });
      // Before the tile is counted as done.
      ptx::bulk_wait();
    });
  }

 private:
  // How many steps from this one on may add by now. Each lane looks at one.
  SOFTFUSE_DEVICE int count_ready(const Work& work, int first_step) const {
    const int step = min(first_step + ptx::lane(), work.steps() - 1);
    const int64_t index = params_.sums.dq_tile_index(params_, work.other_head_of(step),
                                                     work.first_query_block + work.block_of(step),
                                                     Config::first_dq_tile(consumer_, step));
    const int tiles = ptx::load_after_stores(params_.sums.tiles_added[index]);
    const bool must_wait = tiles < (params_.is_deterministic ? work.tile : 1);
    return __clz(__brev(__ballot_sync(ptx::kAllLanes, must_wait)));
  }

  SOFTFUSE_DEVICE void send(float* sums, bool adds) {
    constexpr int kBytes = kDqTileFloats * sizeof(float);
    auto& pipeline = shared_.dq_pipelines[consumer_];
    const uint32_t source =
        ptx::shared_address(shared_.dq_tiles[state_.index][consumer_ * ptx::kWarpgroupWarps]);
    pipeline.wait(state_);
    // For the consumers too, who would wait long for their writes to land.
    ptx::fence_proxy_async();
    if (ptx::elect_one()) {
      adds ? ptx::bulk_reduce_add(sums, source, kBytes) : ptx::bulk_store(sums, source, kBytes);
      ptx::bulk_commit();
      ptx::bulk_wait_read();
      pipeline.empty_barrier(state_).arrive();
    }
    __syncwarp();
    state_.advance();
  }

  const Params& params_;
  SharedStorage<Config>& shared_;
  int consumer_;
  tile::PipelineState<Config::kShape.dq_stages> state_;
};

}  // namespace softfuse::backward::fused
