// Hands a worker its next tile.
#pragma once

#include "arch/cuda/ptx/warp.cuh"
#include "ops/attention/backward/work.h"

namespace softfuse::backward {

// By one thread. After the last tile, the work `is_end`.
SOFTFUSE_DEVICE void fetch_tile(const CommonParams& params, const Schedule& schedule,
                                int block_rows, Work& work) {
  while (true) {
    const int work_index = atomicAdd(&params.work_counters[static_cast<int>(schedule.side)], 1);
    if (work_index >= schedule.count_work(params)) break;
    if (schedule.find_work(params, work_index, block_rows, work)) return;
  }
  work.heads = 0;
}

}  // namespace softfuse::backward
