// Tiles on their way from a scheduler, in a cluster's first block, to the warps of all its blocks.
#pragma once

#include "arch/sm90/ptx/cluster.cuh"
#include "arch/sm90/tile/pipeline.cuh"

namespace softfuse::tile {

template <class Work, int kSlots>
struct WorkQueue {
  using Place = Cursor<kSlots>;

  SOFTFUSE_DEVICE void init_queue(int cluster_blocks, int reading_warps) {
    blocks = cluster_blocks;
    work_ring.init(blocks * reading_warps);
    wants_work.init(1);
  }

  // By the scheduler, once it has claimed and written the slot.
  SOFTFUSE_DEVICE void announce(Place place) {
    hw::publish_shared_writes();
    for (int rank = 1; rank < blocks; ++rank) {
      hw::copy_to_block(work[place.slot], work_ring.filled(place), rank);
    }
    work_ring.filled(place).arrive();
  }

  // The rest are by whole warps. One of each block asks, once for each tile.
  SOFTFUSE_DEVICE void ask_for_work() {
    if (hw::elect_lane()) wants_work.arrive();
    __syncwarp();
  }

  // Calls `use(work)` until there is no more.
  template <class Use>
  SOFTFUSE_DEVICE void for_each_work(Use use) {
    for (Place place;; place.advance()) {
      work_ring.wait(place);
      if (hw::uniform(work[place.slot].is_end())) return;
      use(work[place.slot]);
      __syncwarp();
      if (hw::elect_lane()) hw::arrive_in_block(work_ring.emptied(place), 0);
      __syncwarp();
    }
  }

  Work work[kSlots];
  Ring<kSlots> work_ring;
  hw::Barrier wants_work;
  int blocks;
};

}  // namespace softfuse::tile
