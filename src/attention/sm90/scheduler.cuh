// The scheduler: one thread that draws this block's tiles and announces them to the other warps.
#pragma once

#include "attention/sm90/params.h"
#include "attention/sm90/shared_storage.cuh"

namespace softfuse::sm90 {

template <class Config>
SOFTFUSE_DEVICE void run_scheduler(const ForwardParams& params, SharedStorage<Config>& shared) {
  const Schedule& schedule = params.schedule;
  if (params.problem.batch.is_packed()) hw::wait_for_previous_kernel();

  tile::Cursor<Config::kWorkSlots> cursor;
  uint32_t parity = 0;
  for (int ticket = blockIdx.x;; parity ^= 1) {
    hw::Barrier& filled = shared.work_ring.claim(cursor);
    Assignment& work = shared.work[cursor.slot];
    cursor.advance();
    if (!schedule.has(params.problem, ticket)) {
      work.blocks = 0;
      filled.arrive();
      break;
    }
    static_cast<Work&>(work) = schedule.work(params.problem, ticket);
    const TileShape shape = schedule.tiling.shape;
    work.missing_rows = (shape.tokens - work.queries.size()) << shape.heads_log2;
    work.kv_head = work.first_head / params.problem.group();
    filled.arrive();

    // A tile drawn early could wait here while other blocks have nothing to do.
    shared.wants_work.wait(parity);
    if (schedule.header == nullptr) {
      ticket += schedule.workers;
    } else {
      hw::wait_for_previous_kernel();
      ticket = atomicAdd(&schedule.header->next_ticket, 1);
    }
  }

  // Stay until the last rows are stored, so that the time limit on waits covers them too.
  for (int slot = 1; slot < Config::kWorkSlots; ++slot) {
    shared.work_ring.claim(cursor);
    cursor.advance();
  }
}

}  // namespace softfuse::sm90
