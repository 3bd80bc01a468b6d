// An adder: one warp that takes a consumer's squares of the queries' gradient to their sums.
//
// The first tile to be drawn stores a square, so the sums need no clearing, and the others add to
// it. For the same bits on every run, they too keep the order of drawing. A block's even squares go
// together, and so do its odd ones.
//
// It has one step's time for all its waits, each of which takes hundreds of clocks.
#pragma once

#include "arch/sm90/attention_backward/shared_storage.cuh"
#include "arch/sm90/ptx/bulk.cuh"

namespace softfuse::backward::fused {

template <class Config>
class Adder {
 public:
  SOFTFUSE_DEVICE Adder(const Params& params, SharedStorage<Config>& shared, int consumer)
      : params_(params), shared_(shared), consumer_(consumer) {}

  SOFTFUSE_DEVICE void run() {
    shared_.queue.for_each_work([&](const Work& work) {
      if (Config::kIsPair && hw::rank_in_pair() == 1) return;
      const int first_slot = hw::uniform(work.first_slot);
      const Range already_stored = uniform(work.blocks_before);
      int ready_steps = 0;
      for_each_step(work, [&](int step, int block, int head) {
        const bool adds = contains(already_stored, block);
        while (adds && step >= ready_steps) ready_steps = step + count_ready(work, step);
        const int first = Config::first_square(consumer_, step);
        const int64_t index = params_.sums.square_index(params_, head, first_slot + block, 0);
#pragma unroll 1
        for (int square = first; square < Config::kSquares; square += kConsumers) {
          send(params_.sums.of_queries + (index + square) * kSquareFloats, adds);
        }
        if ((params_.is_deterministic || !adds) && hw::elect_lane()) {
          hw::finish_stores();
          hw::set_after_stores(params_.sums.tiles_added[index + first], work.tile + 1);
        }
        __syncwarp();
      });
      // Before the tile is counted as done.
      hw::finish_stores();
    });
  }

 private:
  // How many steps from this one on may add by now. Each lane looks at one.
  SOFTFUSE_DEVICE int count_ready(const Work& work, int first_step) const {
    const int step = lesser(first_step + hw::lane(), work.steps() - 1);
    const int block = step / work.heads;
    const int64_t index = params_.sums.square_index(
        params_, work.first_other_head + step - block * work.heads,
        work.first_slot + work.blocks.begin + block, Config::first_square(consumer_, step));
    const int tiles = hw::load_after_stores(params_.sums.tiles_added[index]);
    const bool must_wait = tiles < (params_.is_deterministic ? work.tile : 1);
    return __clz(__brev(__ballot_sync(hw::kAllLanes, must_wait)));
  }

  SOFTFUSE_DEVICE void send(float* sums, bool adds) {
    constexpr int kBytes = kSquareFloats * sizeof(float);
    auto& ring = shared_.square_rings[consumer_];
    const uint32_t source =
        hw::shared_address(shared_.squares[place_.slot][consumer_ * hw::kWarpgroupWarps]);
    ring.wait(place_);
    // For the consumers too, who would wait long for their writes to land.
    hw::publish_shared_writes();
    if (hw::elect_lane()) {
      adds ? hw::add_floats(sums, source, kBytes) : hw::store_bytes(sums, source, kBytes);
      hw::commit_stores();
      hw::wait_for_stores_to_read();
      ring.emptied(place_).arrive();
    }
    __syncwarp();
    place_.advance();
  }

  const Params& params_;
  SharedStorage<Config>& shared_;
  int consumer_;
  tile::Cursor<Config::kShape.square_slots> place_;
};

}  // namespace softfuse::backward::fused
