// Registers on their way between the same warp of a pair's two CTAs, in both directions.
#pragma once

#include "arch/cuda/ptx/copy.cuh"
#include "arch/sm90/ptx/cluster.cuh"
#include "arch/sm90/tile/pipeline.cuh"

namespace softfuse::tile {

// All calls are made by the whole warp. A message has up to `kLaneBytes` for each lane.
template <int kLaneBytes>
class Channel {
 public:
  using State = PipelineState<1>;

  SOFTFUSE_DEVICE void init() { pipeline_.init(1); }

  template <class Message>
  SOFTFUSE_DEVICE void send(const Message& message, State state) {
    ptx::Mbarrier& full_barrier = pipeline_.acquire(state);
    if (ptx::elect_one())
      ptx::expect_in_cta(full_barrier, sizeof(Message) * ptx::kWarpThreads, other());
    __syncwarp();
    const auto quads = bits_as<Quads<Message>>(message);
#pragma unroll
    for (int i = 0; i < sizeof(Message) / sizeof(uint4); ++i) {
      ptx::store_in_cta(quads.values[i], inbox_[i][ptx::lane()], full_barrier, other());
    }
  }

  template <class Message>
  SOFTFUSE_DEVICE Message receive(State state) {
    pipeline_.wait(state);
    Quads<Message> quads;
#pragma unroll
    for (int i = 0; i < sizeof(Message) / sizeof(uint4); ++i) {
      quads.values[i] = ptx::load_shared(ptx::shared_address(&inbox_[i][ptx::lane()]));
    }
    return bits_as<Message>(quads);
  }

  // Only once the message has been used, or this could overtake its loads.
  SOFTFUSE_DEVICE void release(State& state) {
    ptx::arrive_in_cta_for_warp(pipeline_.empty_barrier(state), other());
    __syncwarp();
    state.advance();
  }

 private:
  template <class Message>
  struct Quads {
    static_assert(sizeof(Message) <= kLaneBytes);
    uint4 values[sizeof(Message) / sizeof(uint4)];
  };

  static SOFTFUSE_DEVICE int other() { return ptx::rank_in_pair() ^ 1; }

  uint4 inbox_[kLaneBytes / sizeof(uint4)][ptx::kWarpThreads];
  Pipeline<1> pipeline_;
};

}  // namespace softfuse::tile
