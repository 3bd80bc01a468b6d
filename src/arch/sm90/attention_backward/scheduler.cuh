// The scheduler: one thread that draws a worker's tiles. All come from one counter, so a tile that
// waits for an earlier one waits for a worker that is running.
#pragma once

#include "arch/cuda/attention_backward/fetch.cuh"
#include "arch/cuda/ptx/copy.cuh"
#include "arch/sm90/tile/work_queue.cuh"

namespace softfuse::backward {

// Calls `report(work)` for each tile, once every warp is done with it.
template <int kStages, class Report>
SOFTFUSE_DEVICE void fetch_tiles(const CommonParams& params, const Schedule& schedule,
                                 tile::WorkQueue<Work, kStages>& queue, Report report) {
  ptx::prefetch_parameters(params);
  ptx::prefetch_parameters(schedule);
  // No other warp touches global memory before it has work.
  ptx::griddepcontrol_wait();
  ptx::launch_dependents();

  using State = tile::PipelineState<kStages>;
  for (uint32_t fetched = 0, done = 0;; ++fetched) {
    Work& work = queue.work[State::after(fetched).index];
    fetch_tile(params, schedule, params.query_block_rows(), work);
    queue.broadcast(State::after(fetched));
    // Wait for the earlier tiles, which frees the next slot too. Behind a brief tile that would
    // delay the next, so only that slot is freed. At the end, the time limit covers the last rows.
    constexpr int kBriefSteps = 4;
    const bool is_brief = !work.is_end() && work.steps() <= kBriefSteps;
    const uint32_t left_running = is_brief ? kStages - 2 : 0;
    for (; done + left_running < fetched; ++done) {
      const State state = State::after(done);
      queue.work_pipeline.empty_barrier(state).wait_or_trap(state.phase);
      report(queue.work[state.index]);
    }
    if (work.is_end()) return;
    queue.wants_work.wait_or_trap(fetched % 2);
  }
}

}  // namespace softfuse::backward
