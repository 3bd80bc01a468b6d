// Joins the pieces of split sequences.
#include "arch/cuda/attention/params.h"
#include "arch/cuda/launch.cuh"
#include "arch/cuda/ptx/barrier.cuh"
#include "ops/attention/schedule/find_work.h"

namespace softfuse::gpu {
namespace {

constexpr int kThreads = 128;
constexpr int kBlocksPerWorker = 4;

SOFTFUSE_INLINE int count_quads(const Job& job) {
  return ceil_div(job.problem.dim_v, Partials::kQuadColumns);
}

__global__ __launch_bounds__(kThreads,
                             kBlocksPerWorker) void finish_kernel(const __grid_constant__ Job job) {
  const AttentionProblem& problem = job.problem;
  const AttentionResults& results = job.results;
  const Schedule& schedule = job.schedule;
  hw::let_next_kernel_start();

  // The plan and the lengths were complete before the attention kernel let this one start.
  const SplitQueries split_queries(schedule, problem);
  const unsigned quads = count_quads(job);
  const unsigned query_items = quads * problem.heads;
  const unsigned items = split_queries.size() * query_items;
  for (unsigned item = blockIdx.x * kThreads + threadIdx.x; item < items;
       item += gridDim.x * kThreads) {
    const SplitQuery query = split_queries[item / query_items];
    const int head = item % query_items / quads;
    const int column = item % quads * Partials::kQuadColumns;
    SplitRow row(problem, results, schedule.partials, query, head, column);
    hw::wait_for_previous_kernel();
    row.join_pieces();
    row.store();
  }
  // What follows waits only for this kernel.
  hw::wait_for_previous_kernel();
}

}  // namespace

void launch_finish(const Job& job, void* stream) {
  const int64_t rows = lesser(int64_t{job.problem.batch.query_count()} * job.problem.heads,
                              int64_t{job.schedule.split_row_limit / 2});
  const int64_t blocks = clamped<int64_t>(ceil_div<int64_t>(rows * count_quads(job), kThreads), 1,
                                          kBlocksPerWorker * job.schedule.workers);
  cuda::launch(finish_kernel,
               {.blocks = static_cast<int>(blocks),
                .threads = kThreads,
                .stream = stream,
                .overlaps_previous = true},
               job);
}

}  // namespace softfuse::gpu
