// What the tile scheduler of a backward kernel fetches. All tiles come from one counter, so a tile
// that waits for an earlier one waits for a CTA that is running.
#pragma once

#include "arch/cuda/ptx/copy.cuh"
#include "arch/sm90/tile/scheduler.cuh"
#include "ops/attention/backward/work.h"

namespace softfuse::backward {

// Calls `report(work)` for each tile, once every warp is done with it.
template <int kStages>
SOFTFUSE_DEVICE void fetch_tiles(const CommonParams& params, const Schedule& schedule,
                                 tile::Scheduler<Work, kStages>& scheduler, auto report) {
  ptx::prefetch_parameters(params);
  ptx::prefetch_parameters(schedule);
  // No other warp touches global memory before it has work.
  ptx::griddepcontrol_wait();
  ptx::launch_dependents();

  uint32_t done = 0;
  const auto fetch = [&](Work& work) {
    schedule.fetch(params, params.query_block_rows(), work);
    return !work.is_end();
  };
  scheduler.run(fetch, [&](const Work& work, uint32_t count, bool is_found) {
    // Wait for the earlier tiles. Behind a brief tile that would delay the next, so only the stage
    // that the next one needs is waited for. At the end, the time limit covers the last rows.
    constexpr int kBriefSteps = 4;
    const uint32_t left_running = is_found && work.steps() <= kBriefSteps ? kStages - 2 : 0;
    for (; done + left_running < count; ++done) report(scheduler.await_done(done));
  });
}

}  // namespace softfuse::backward
