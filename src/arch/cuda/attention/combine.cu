// Combines the partial results of KV splits.
#include "arch/cuda/attention/params.h"
#include "arch/cuda/launch.cuh"
#include "arch/cuda/ptx/barrier.cuh"
#include "ops/attention/schedule/find_work.h"

namespace softfuse::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kCtasPerWorker = 4;

SOFTFUSE_INLINE int count_quads(const CommonParams& params) {
  return ceil_div(params.problem.dim_v, Partials::kQuadColumns);
}

__global__ __launch_bounds__(kThreads, kCtasPerWorker) void combine_kernel(
    const __grid_constant__ CommonParams params) {
  const AttentionProblem& problem = params.problem;
  const AttentionResults& results = params.results;
  const Schedule& schedule = params.schedule;
  ptx::launch_dependents();

  // The plan and the lengths were complete before the attention kernel let this one start.
  const SplitQueries split_queries(schedule, problem);
  const unsigned quads = count_quads(params);
  const unsigned query_items = quads * problem.heads;
  const unsigned items = split_queries.size() * query_items;
  for (unsigned item = blockIdx.x * kThreads + threadIdx.x; item < items;
       item += gridDim.x * kThreads) {
    const SplitQuery query = split_queries[item / query_items];
    const int head = item % query_items / quads;
    const int column = item % quads * Partials::kQuadColumns;
    SplitRow row(problem, results, schedule.partials, query, head, column);
    ptx::griddepcontrol_wait();
    row.combine_splits();
    row.store();
  }
  // What follows waits only for this kernel.
  ptx::griddepcontrol_wait();
}

}  // namespace

void launch_combine(const CommonParams& params, void* stream) {
  const int64_t rows = min(int64_t{params.problem.batch.query_count()} * params.problem.heads,
                           int64_t{params.schedule.split_row_limit / 2});
  const int64_t ctas = clamp<int64_t>(ceil_div<int64_t>(rows * count_quads(params), kThreads), 1,
                                      kCtasPerWorker * params.schedule.workers);
  cuda::launch<combine_kernel>({SmLimit::ctas(ctas), kThreads, stream}, params);
}

}  // namespace softfuse::cuda
