// Hands a worker its next tile.
#pragma once

#include "arch/cuda/ptx/warp.cuh"
#include "ops/attention/backward/work.h"

namespace softfuse::backward {

// By one thread. After the last tile, the work `is_end`.
SOFTFUSE_DEVICE void draw_tile(const Job& job, const Schedule& schedule, int block_rows,
                               Work& work) {
  while (true) {
    const int ticket = atomicAdd(&job.next_tickets[static_cast<int>(schedule.side)], 1);
    if (ticket >= schedule.count_tickets(job)) break;
    if (schedule.find_work(job, ticket, block_rows, work)) return;
  }
  work.heads = 0;
}

}  // namespace softfuse::backward
