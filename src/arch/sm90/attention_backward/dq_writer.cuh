// A dQ writer: one warp that takes a consumer's dQ tiles to the accumulator in global memory.
//
// The first tile of keys to be fetched stores a dQ tile, so the accumulator needs no clearing, and
// the others add to it. For the same bits on every run, they too keep the order of fetching. A
// block's even dQ tiles go together, and so do its odd ones.
//
// Under a mask, a tile's list names the last tile before it at each block. But sorted tiles come in
// an order that the lists do not know, so for them the accumulator is cleared. So is a small one.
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
    shared_.scheduler.template for_each_work<Config::kLists && Config::kIsPair>(
        [&](const Work& work) {
          if (Config::kIsPair && ptx::rank_in_pair() == 1) return;
          if (Config::tiles_store_dq(params_)) return;
          const int first_query_block = ptx::uniform(work.first_query_block);
          const Range already_stored = uniform(work.blocks.visited_before);
          const bool is_listed = work.blocks.is_listed<Config::kLists>();
          int ready_steps = params_.sums.is_cleared ? INT32_MAX : 0;
          for_each_step<Config>(work, [&](Step step) {
            const bool adds = params_.sums.is_cleared ||
                              (is_listed ? work.blocks.list[step.block].earlier_tile > 0
                                         : already_stored.contains(step.block));
            while (adds && step.index >= ready_steps)
              ready_steps = step.index + count_ready(work, step.index);
            const int first = Config::first_dq_tile(consumer_, step.index);
            const int query_block = is_listed ? work.query_block<true>(step.block, Config::kQueries)
                                              : first_query_block + step.block;
            const int64_t index = params_.sums.dq_tile_index(params_, step.head, query_block, 0);
#pragma unroll 1
            for (int dq_tile = first; dq_tile < Config::kDqTiles; dq_tile += kConsumers) {
              send(params_.sums.dq_accum + (index + dq_tile) * kDqTileFloats, adds,
                   Config::is_half_used(dq_tile));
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
    const int block = work.block_of(step);
    const int& added = params_.sums.tiles_added[params_.sums.dq_tile_index(
        params_, work.other_head_of<Config::kLists>(step),
        work.query_block<Config::kLists>(block, Config::kQueries),
        Config::first_dq_tile(consumer_, step))];
    const bool is_listed = work.blocks.is_listed<Config::kLists>();
    const int tiles = ptx::load_after_stores(added);
    const bool must_wait = tiles < (!params_.is_deterministic ? 1
                                    : is_listed               ? work.blocks.list[block].earlier_tile
                                                              : work.tile);
    return __clz(__brev(__ballot_sync(ptx::kAllLanes, must_wait)));
  }

  SOFTFUSE_DEVICE void send(float* sums, bool adds, bool is_half_used) {
    constexpr int kWarpFloats = kDqTileFloats / ptx::kWarpgroupWarps;
    auto& pipeline = shared_.dq_pipelines[consumer_];
    const uint32_t source =
        ptx::shared_address(shared_.dq_tiles[state_.index][consumer_ * ptx::kWarpgroupWarps]);
    pipeline.wait(state_);
    // For the consumers too, who would wait long for their writes to land.
    ptx::fence_proxy_async();
    if (ptx::elect_one()) {
      const auto copy = [&](int first, int count) {
        const uint32_t from = source + first * sizeof(float);
        const int bytes = count * sizeof(float);
        adds ? ptx::bulk_reduce_add(sums + first, from, bytes)
             : ptx::bulk_store(sums + first, from, bytes);
      };
      if (is_half_used) {
        for (int first = 0; first < kDqTileFloats; first += kWarpFloats)
          copy(first, kWarpFloats / 2);
      } else {
        copy(0, kDqTileFloats);
      }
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
