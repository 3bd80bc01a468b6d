// Registers on their way between the same warp of a pair's two blocks, in both directions.
#pragma once

#include "arch/cuda/ptx/copy.cuh"
#include "arch/sm90/ptx/cluster.cuh"
#include "arch/sm90/tile/pipeline.cuh"

namespace softfuse::tile {

// All calls are made by the whole warp. A message has up to `kLaneBytes` for each lane.
template <int kLaneBytes>
class Channel {
 public:
  using Place = Cursor<1>;

  SOFTFUSE_DEVICE void init() { ring_.init(1); }

  template <class Message>
  SOFTFUSE_DEVICE void send(const Message& message, Place place) {
    hw::Barrier& filled = ring_.claim(place);
    if (hw::elect_lane()) hw::expect_in_block(filled, sizeof(Message) * hw::kWarpThreads, other());
    __syncwarp();
    const auto quads = bits_as<Quads<Message>>(message);
#pragma unroll
    for (int i = 0; i < sizeof(Message) / sizeof(uint4); ++i) {
      hw::store_in_block(quads.values[i], inbox_[i][hw::lane()], filled, other());
    }
  }

  template <class Message>
  SOFTFUSE_DEVICE Message receive(Place place) {
    ring_.wait(place);
    Quads<Message> quads;
#pragma unroll
    for (int i = 0; i < sizeof(Message) / sizeof(uint4); ++i) {
      quads.values[i] = hw::load_shared(hw::shared_address(&inbox_[i][hw::lane()]));
    }
    return bits_as<Message>(quads);
  }

  // Only once the message has been used, or this could overtake its loads.
  SOFTFUSE_DEVICE void release(Place& place) {
    if (hw::elect_lane()) hw::arrive_in_block(ring_.emptied(place), other());
    __syncwarp();
    place.advance();
  }

 private:
  template <class Message>
  struct Quads {
    static_assert(sizeof(Message) <= kLaneBytes);
    uint4 values[sizeof(Message) / sizeof(uint4)];
  };

  static SOFTFUSE_DEVICE int other() { return hw::rank_in_pair() ^ 1; }

  uint4 inbox_[kLaneBytes / sizeof(uint4)][hw::kWarpThreads];
  Ring<1> ring_;
};

}  // namespace softfuse::tile
