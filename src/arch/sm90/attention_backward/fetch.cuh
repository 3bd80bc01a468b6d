// What the tile scheduler of a backward kernel fetches. All tiles come from one counter, so a tile
// that waits for an earlier one waits for a CTA that is running.
#pragma once

#include "arch/cuda/attention_backward/tile_lists.h"
#include "arch/cuda/ptx/copy.cuh"
#include "arch/cuda/team.cuh"
#include "arch/sm90/tile/scheduler.cuh"

namespace softfuse::backward {

// Calls `report(work)` for each tile, once every warp is done with it. It is one thread or, with
// `kLists`, a whole warp.
template <bool kLists, Side kSide, int kStages>
SOFTFUSE_DEVICE void fetch_tiles(const CommonParams& params, const Schedule& schedule,
                                 const TileLists& lists, int worker,
                                 tile::Scheduler<Work, kStages>& scheduler, auto report) {
  // No other warp touches global memory before it has work.
  const auto await_earlier_kernels = [] {
    ptx::griddepcontrol_wait();
    ptx::launch_dependents();
  };
  // Without lists, the first tile is found while the kernel before still runs. That one let this
  // one start only once the counter was cleared and the sequences were listed.
  if constexpr (kLists) await_earlier_kernels();

  uint32_t done = 0;
  const auto fetch = [&](Work& work) {
    if constexpr (kLists) {
      lists.fetch<kSide>(cuda::Warp{}, params, schedule, params.query_block_rows(),
                         worker * kStages + scheduler.stage_of(work), work);
      scheduler.publish_list();
    } else {
      schedule.fetch(params, params.query_block_rows(), work, await_earlier_kernels);
    }
    return !work.is_end();
  };
  scheduler.template run<kLists>(fetch, [&](const Work& work, uint32_t count, bool is_found) {
    if (count == 0 && !is_found) await_earlier_kernels();
    // Wait for the earlier tiles. Behind a brief tile that would delay the next, so only the stage
    // that the next one needs is waited for. At the end, the time limit covers the last rows.
    constexpr int kBriefSteps = 4;
    const uint32_t left_running = is_found && work.steps() <= kBriefSteps ? kStages - 2 : 0;
    for (; done + left_running < count; ++done) {
      const Work& finished = scheduler.await_done(done);
      if (!kLists || ptx::lane() == 0) report(finished);
    }
  });
}

}  // namespace softfuse::backward
