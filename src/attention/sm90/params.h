// What the host hands to a forward kernel.
#pragma once

#include <cuda.h>

#include "attention/problem.h"
#include "attention/schedule.h"
#include "attention/sm90/config.h"

namespace softfuse::sm90 {

struct ForwardParams {
  CUtensorMap queries;
  CUtensorMap keys;
  CUtensorMap values;
  CUtensorMap out;  // If `out_takes_tma`
  AttentionProblem problem;
  AttentionResults results;
  Schedule schedule;
  bool out_takes_tma;
};

// Fills in the header and the slots on the device. The kernel launched next may overlap it.
void prepare_schedule(const Schedule& schedule, const Batch& batch, void* stream);

// For entry `kShape` of the table. Each is compiled in a file of its own.
template <int kShape, Scores kScores>
void launch_forward(const ForwardParams& params, void* stream);

}  // namespace softfuse::sm90
