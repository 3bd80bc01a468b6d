// What the host hands to the kernels of a forward call: plan, attend, finish.
#pragma once

#include <cuda.h>

#include "attention/problem.h"
#include "attention/results.h"
#include "attention/schedule.h"
#include "attention/sm90/config.h"

namespace softfuse::sm90 {

struct Job {
  AttentionProblem problem;
  AttentionResults results;
  Schedule schedule;
};

struct ForwardParams : Job {
  CUtensorMap prefill_queries;
  CUtensorMap decode_queries;  // If their tiles have another shape
  CUtensorMap keys;            // For pages, these two only if `pages_take_boxes`
  CUtensorMap values;
  CUtensorMap out;  // If `out_takes_tma`
  bool out_takes_tma;
  bool out_takes_vectors;  // Of eight elements, or four floats
  bool pages_take_boxes;
  bool pages_take_vectors;
  // Sums are set aside in partial rows after those of the splits: one for each row of out or, if
  // those are fewer, one for each row of a worker's tile.
  bool sets_aside_by_worker;
};

// Each may start while the kernel before it runs, and waits for that one itself.
void launch_plan(const Job& job, void* stream);
void launch_finish(const Job& job, void* stream);

// Each is compiled in a file of its own.
template <Source kSource, int kShape, Scores kScores>
void launch_forward(const ForwardParams& params, void* stream);

}  // namespace softfuse::sm90
