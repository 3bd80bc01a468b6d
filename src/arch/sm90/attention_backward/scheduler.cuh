// The scheduler: one thread that draws a worker's tiles. All come from one counter, so a tile that
// waits for an earlier one waits for a worker that is running.
#pragma once

#include "arch/cuda/attention_backward/fetch.cuh"
#include "arch/cuda/ptx/copy.cuh"
#include "arch/sm90/tile/work_queue.cuh"

namespace softfuse::backward {

// Calls `report(work)` for each tile, once every warp is done with it.
template <int kSlots, class Report>
SOFTFUSE_DEVICE void draw_tiles(const Job& job, const Schedule& schedule,
                                tile::WorkQueue<Work, kSlots>& queue, Report report) {
  hw::prefetch_parameters(job);
  hw::prefetch_parameters(schedule);
  // No other warp touches global memory before it has work.
  hw::wait_for_previous_kernel();
  hw::let_next_kernel_start();

  using Place = tile::Cursor<kSlots>;
  for (uint32_t drawn = 0, done = 0;; ++drawn) {
    Work& work = queue.work[Place::after(drawn).slot];
    draw_tile(job, schedule, job.slot_rows(), work);
    queue.announce(Place::after(drawn));
    // Wait for the earlier tiles, which frees the next slot too. Behind a brief tile that would
    // delay the next, so only that slot is freed. At the end, the time limit covers the last rows.
    constexpr int kBriefSteps = 4;
    const bool is_brief = !work.is_end() && work.steps() <= kBriefSteps;
    const uint32_t left_running = is_brief ? kSlots - 2 : 0;
    for (; done + left_running < drawn; ++done) {
      const Place place = Place::after(done);
      queue.work_ring.emptied(place).wait_or_trap(place.lap_parity);
      report(queue.work[place.slot]);
    }
    if (work.is_end()) return;
    queue.wants_work.wait_or_trap(drawn % 2);
  }
}

}  // namespace softfuse::backward
