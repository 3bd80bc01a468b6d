// The scheduler: one thread that draws a worker's tiles. All come from one counter, so a tile that
// waits for an earlier one waits for a worker that is running.
#pragma once

#include "attention/backward/gpu/draw.cuh"
#include "cuda/hw/copy.cuh"
#include "cuda/tile/work_queue.cuh"

namespace softfuse::backward {

template <int kSlots>
SOFTFUSE_DEVICE void draw_tiles(const Job& job, const Schedule& schedule,
                                tile::WorkQueue<Work, kSlots>& queue) {
  hw::prefetch_parameters(job);
  hw::prefetch_parameters(schedule);
  // No other warp touches global memory before it has work.
  hw::wait_for_previous_kernel();
  hw::let_next_kernel_start();

  // The slots are an even number, so a slot's parity is that of the request for it.
  static_assert(kSlots % 2 == 0);
  tile::Cursor<kSlots> place;
  for (;; place.advance()) {
    queue.work_ring.claim(place);
    draw_tile(job, schedule, job.slot_rows(), queue.work[place.slot]);
    queue.announce(place);
    if (queue.work[place.slot].is_end()) break;
    queue.wants_work.wait_or_trap(place.slot % 2);
  }
  // Stay until the last rows are stored, so that the time limit on waits covers them too.
  for (int slot = 1; slot < kSlots; ++slot) {
    place.advance();
    queue.work_ring.claim(place);
  }
}

}  // namespace softfuse::backward
