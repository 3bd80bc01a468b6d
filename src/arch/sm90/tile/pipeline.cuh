// Slots in shared memory that a producer fills and consumer warps read, round and round.
#pragma once

#include <cstdint>

#include "arch/sm90/ptx/mbarrier.cuh"

namespace softfuse::tile {

// Each party keeps its own place in a ring.
template <int kSlots>
struct Cursor {
  // A count takes fewer registers than the cursors that follow from it.
  static SOFTFUSE_DEVICE Cursor after(uint32_t count) {
    return {static_cast<int>(count % kSlots), count / kSlots % 2};
  }

  SOFTFUSE_DEVICE void advance() {
    if (++slot == kSlots) {
      slot = 0;
      lap_parity ^= 1;
    }
  }

  SOFTFUSE_DEVICE void advance(int slots) {
    lap_parity ^= (slot + slots) / kSlots & 1;
    slot = (slot + slots) % kSlots;
  }

  int slot = 0;
  uint32_t lap_parity = 0;
};

// Only the barriers: tiles lie apart from them, since they need a far coarser alignment.
template <int kSlots>
class Ring {
 public:
  using Place = Cursor<kSlots>;

  SOFTFUSE_DEVICE void init(int consumer_warps, int producers = 1) {
    for (int slot = 0; slot < kSlots; ++slot) {
      filled_[slot].init(producers);
      emptied_[slot].init(consumer_warps);
    }
  }

  // The producer waits for the slot, and gets the barrier on which to announce its contents.
  // Stuck consumers leave it waiting too, so its time limit serves for theirs.
  SOFTFUSE_DEVICE hw::Barrier& claim(Place place) {
    emptied_[place.slot].wait_or_trap(place.lap_parity ^ 1);
    return filled(place);
  }

  SOFTFUSE_DEVICE hw::Barrier& filled(Place place) { return filled_[place.slot]; }
  SOFTFUSE_DEVICE hw::Barrier& emptied(Place place) { return emptied_[place.slot]; }

  SOFTFUSE_DEVICE void wait(Place place) { filled_[place.slot].wait(place.lap_parity); }

  // True serves as a wait.
  SOFTFUSE_DEVICE bool is_filled(Place place) {
    return filled_[place.slot].has_ended(place.lap_parity);
  }

  // By a whole warp, once all its lanes are done with the slot.
  SOFTFUSE_DEVICE void release(Place place) {
    if (hw::elect_lane()) emptied_[place.slot].arrive();
  }

  // For a warp that has no use for the slot.
  SOFTFUSE_DEVICE void skip(Place& place) {
    wait(place);
    release(place);
    __syncwarp();
    place.advance();
  }

 private:
  hw::Barrier filled_[kSlots];
  hw::Barrier emptied_[kSlots];
};

// Lets warpgroups use the tensor cores in turn. Left alone they would fall into step, multiply at
// the same time, and then leave the tensor cores idle while all of them take exponentials.
template <int kWarpgroups>
class Turns {
 public:
  SOFTFUSE_DEVICE explicit Turns(int warpgroup)
      : own_(1 + warpgroup), next_(warpgroup + 1 == kWarpgroups ? 1 : 2 + warpgroup) {
    if (warpgroup + 1 == kWarpgroups) pass();
  }

  SOFTFUSE_DEVICE void take() { hw::sync_at<2 * hw::kWarpgroupThreads>(own_); }
  SOFTFUSE_DEVICE void pass() { hw::arrive_at<2 * hw::kWarpgroupThreads>(next_); }

 private:
  int own_;
  int next_;
};

}  // namespace softfuse::tile
