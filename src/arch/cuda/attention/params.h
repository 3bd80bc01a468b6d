// What the host hands to the kernels of a forward call on any GPU: plan, attend, combine.
#pragma once

#include <algorithm>

#include "arch/cuda/attention/variants.h"
#include "ops/attention/results.h"
#include "ops/attention/schedule/layout.h"

namespace softfuse::cuda {

struct CommonParams {
  AttentionProblem problem;
  AttentionResults results;
  Schedule schedule;
  bool out_is_vectorized;  // Of eight elements, or four floats
  // Accumulators are flushed to partial rows after those of the splits: one for each row of out or,
  // if those are fewer, one for each row of a worker's tile.
  bool flushes_by_worker;
};

inline int rows_to_flush(const AttentionProblem& problem, const KernelShape& kernel_shape,
                         int segment_keys) {
  if (problem.batch.keys.longest() <= segment_keys) return 0;
  const int64_t rows = int64_t{problem.batch.query_count()} * problem.heads;
  return static_cast<int>(std::min(rows, int64_t{kernel_shape.workers} * kernel_shape.tile_rows));
}

inline CommonParams make_params(const AttentionProblem& problem, const AttentionResults& results,
                                const Schedule& schedule, const KernelShape& kernel_shape) {
  const int vector = results.out.dtype == DType::kFloat32 ? 4 : 8;
  return {problem, results, schedule,
          problem.dim_v % vector == 0 &&
              results.out.rows_aligned_to(vector * size_of(results.out.dtype)),
          schedule.partials.rows - schedule.split_row_limit ==
              kernel_shape.workers * kernel_shape.tile_rows};
}

// Whether both caches' rows are whole, aligned vectors of this size.
inline bool pages_are_vectorized(const AttentionProblem& problem, int bytes) {
  const int element_bytes = size_of(problem.k.dtype);
  return problem.k.rows_aligned_to(bytes) && problem.dim * element_bytes % bytes == 0 &&
         problem.v.rows_aligned_to(bytes) && problem.dim_v * element_bytes % bytes == 0;
}

// Each uses programmatic dependent launch, and waits for the previous kernel itself.
void launch_plan(const CommonParams& params, void* stream);
void launch_combine(const CommonParams& params, void* stream);

}  // namespace softfuse::cuda
