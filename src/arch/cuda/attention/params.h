// What the host hands to the kernels of a forward call on any GPU: plan, list, attend, combine.
#pragma once

#include "arch/cuda/attention/variants.h"
#include "ops/attention/schedule/schedule.h"

namespace softfuse::cuda {

struct CommonParams {
  AttentionResults results;
  Schedule schedule;
  bool out_is_vectorized;  // Of eight elements, or four floats
  // Accumulators are flushed to partial rows after those of the splits: one for each row of out or,
  // if those are fewer, one for each row of a worker's tile.
  bool flushes_by_worker;
  AttentionProblem problem;
};

// Each uses programmatic dependent launch, and waits for the previous kernel itself.
void launch_plan(const CommonParams& params, void* stream);
void launch_listing(const CommonParams& params, void* stream);
void launch_combine(const CommonParams& params, void* stream);

}  // namespace softfuse::cuda
