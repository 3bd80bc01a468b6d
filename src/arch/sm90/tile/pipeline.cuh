// Stages in shared memory that a producer fills and consumer warps read, in a circle.
#pragma once

#include <cstdint>

#include "arch/sm90/ptx/mbarrier.cuh"

namespace softfuse::tile {

// The size of a kernel's shared storage.
template <class Storage>
constexpr int shared_bytes_of() {
  static_assert(sizeof(Storage) <= 227 * 1024, "a CTA's limit on Hopper");
  return sizeof(Storage);
}

// Each producer and consumer keeps its own stage index and phase.
template <int kStages>
struct PipelineState {
  // A count takes fewer registers than the pipeline states that follow from it.
  static SOFTFUSE_DEVICE PipelineState after(uint32_t count) {
    return {static_cast<int>(count % kStages), count / kStages % 2};
  }

  SOFTFUSE_DEVICE void advance() {
    if (++index == kStages) {
      index = 0;
      phase ^= 1;
    }
  }

  SOFTFUSE_DEVICE void advance(int stages) {
    phase ^= (index + stages) / kStages & 1;
    index = (index + stages) % kStages;
  }

  int index = 0;
  uint32_t phase = 0;
};

// For producers that run the same instructions on pipelines of different depths.
class ProducerPlace {
 public:
  SOFTFUSE_DEVICE ProducerPlace(ptx::Mbarrier* barriers, int stages, int index, uint32_t phase)
      : barriers_(barriers), stages_(stages), index_(index), phase_(phase) {}

  SOFTFUSE_DEVICE int index() const { return index_; }

  // As `Pipeline::acquire`.
  SOFTFUSE_DEVICE ptx::Mbarrier& acquire() const {
    barriers_[stages_ + index_].wait_or_trap(phase_ ^ 1);
    return barriers_[index_];
  }

  SOFTFUSE_DEVICE void advance() {
    if (++index_ == stages_) {
      index_ = 0;
      phase_ ^= 1;
    }
  }

 private:
  ptx::Mbarrier* barriers_;
  int stages_;
  int index_;
  uint32_t phase_;
};

// Only the mbarriers: tiles lie apart from them, since they need a far coarser alignment.
template <int kStages>
class Pipeline {
 public:
  using State = PipelineState<kStages>;

  SOFTFUSE_DEVICE void init(int consumer_warps, int producers = 1) {
    for (int index = 0; index < kStages; ++index) {
      full_[index].init(producers);
      empty_[index].init(consumer_warps);
    }
  }

  // The producer waits for the stage, and gets the mbarrier on which to signal its contents. Stuck
  // consumers leave it waiting too, so its time limit serves for theirs.
  SOFTFUSE_DEVICE ptx::Mbarrier& acquire(State state) {
    empty_[state.index].wait_or_trap(state.phase ^ 1);
    return full_barrier(state);
  }

  SOFTFUSE_DEVICE ptx::Mbarrier& full_barrier(State state) { return full_[state.index]; }
  SOFTFUSE_DEVICE ptx::Mbarrier& empty_barrier(State state) { return empty_[state.index]; }

  SOFTFUSE_DEVICE ProducerPlace place(State state = {}) {
    return {reinterpret_cast<ptx::Mbarrier*>(this), kStages, state.index, state.phase};
  }

  SOFTFUSE_DEVICE void wait(State state) { full_[state.index].wait(state.phase); }

  // True serves as a wait.
  SOFTFUSE_DEVICE bool is_full(State state) { return full_[state.index].test_wait(state.phase); }

  // By a whole warp, once all its lanes are done with the stage.
  SOFTFUSE_DEVICE void release(State state) { empty_[state.index].arrive_for_warp(); }

  SOFTFUSE_DEVICE void release_and_advance(State& state) {
    release(state);
    __syncwarp();
    state.advance();
  }

  // For a warp that has no use for the stage.
  SOFTFUSE_DEVICE void skip(State& state) {
    wait(state);
    release_and_advance(state);
  }

  // For a warp that fills its part of the stage with ordinary stores, once all its lanes have.
  SOFTFUSE_DEVICE void commit(State state) { full_barrier(state).arrive_by_warp(); }

 private:
  // `ProducerPlace` finds the second right after the first.
  ptx::Mbarrier full_[kStages];
  ptx::Mbarrier empty_[kStages];
};

// Ping-pong lets warpgroups use the tensor cores in turn. Left alone they would fall into step,
// multiply at the same time, and then leave the tensor cores idle while all take exponentials.
template <int kWarpgroups>
class PingPong {
 public:
  SOFTFUSE_DEVICE explicit PingPong(int warpgroup)
      : own_(1 + warpgroup), next_(warpgroup + 1 == kWarpgroups ? 1 : 2 + warpgroup) {
    if (warpgroup + 1 == kWarpgroups) pass();
  }

  SOFTFUSE_DEVICE void take() { ptx::bar_sync<2 * ptx::kWarpgroupThreads>(own_); }
  SOFTFUSE_DEVICE void pass() { ptx::bar_arrive<2 * ptx::kWarpgroupThreads>(next_); }

 private:
  int own_;
  int next_;
};

}  // namespace softfuse::tile
