// Tiles on their way from a scheduler, in a cluster's first block, to the warps of all its blocks.
#pragma once

#include "arch/sm90/ptx/cluster.cuh"
#include "arch/sm90/tile/pipeline.cuh"

namespace softfuse::tile {

template <class Work, int kStages>
struct WorkQueue {
  using State = PipelineState<kStages>;

  SOFTFUSE_DEVICE void init_queue(int cluster_size, int reading_warps) {
    ctas = cluster_size;
    work_pipeline.init(ctas * reading_warps);
    wants_work.init(1);
  }

  // By the scheduler, once it has claimed and written the slot.
  SOFTFUSE_DEVICE void broadcast(State state) {
    ptx::fence_proxy_async();
    for (int rank = 1; rank < ctas; ++rank) {
      ptx::copy_to_cta(work[state.index], work_pipeline.full_barrier(state), rank);
    }
    work_pipeline.full_barrier(state).arrive();
  }

  // The rest are by whole warps. One of each block asks, once for each tile.
  SOFTFUSE_DEVICE void ask_for_work() {
    if (ptx::elect_one()) wants_work.arrive();
    __syncwarp();
  }

  // Calls `use(work)` until there is no more.
  template <class Use>
  SOFTFUSE_DEVICE void for_each_work(Use use) {
    for (State state;; state.advance()) {
      work_pipeline.wait(state);
      if (ptx::uniform(work[state.index].is_end())) return;
      use(work[state.index]);
      __syncwarp();
      if (ptx::elect_one()) ptx::arrive_in_cta(work_pipeline.empty_barrier(state), 0);
      __syncwarp();
    }
  }

  Work work[kStages];
  Pipeline<kStages> work_pipeline;
  ptx::Mbarrier wants_work;
  int ctas;
};

}  // namespace softfuse::tile
