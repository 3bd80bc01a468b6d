// Joins the pieces of split sequences, and turns those with a bad page id into NaN.
#include "attention/gpu/job.h"
#include "cuda/hw/barrier.cuh"
#include "cuda/launch.cuh"

namespace softfuse::gpu {
namespace {

constexpr int kThreads = 128;
constexpr int kBlocksPerWorker = 4;

SOFTFUSE_INLINE int count_quads(const Job& job) {
  return ceil_div(job.problem.dim_v, Partials::kQuadColumns);
}

__device__ __noinline__ void spoil_bad_sequences(const Job& job) {
  const AttentionProblem& problem = job.problem;
  const AttentionResults& results = job.results;
  const Schedule& schedule = job.schedule;
  for (int sequence = 0; sequence < problem.batch.size(); ++sequence) {
    if (schedule.has_bad_page[sequence] == 0) continue;
    const Range tokens = problem.batch.queries.span(sequence);
    cuda::for_each_item(int64_t{tokens.size()} * problem.heads, [&](int64_t row) {
      const int64_t token = tokens.begin + row / problem.heads;
      const int64_t head = row % problem.heads;
      for (int i = 0; i < problem.dim_v; ++i) results.out.store_float(kNaN, 0, token, head, i);
      if (results.lse) results.lse.element<float>(0, head, token) = kNaN;
    });
  }
}

__global__ __launch_bounds__(kThreads,
                             kBlocksPerWorker) void finish_kernel(const __grid_constant__ Job job) {
  const AttentionProblem& problem = job.problem;
  const AttentionResults& results = job.results;
  const Schedule& schedule = job.schedule;
  hw::let_next_kernel_start();

  // The plan was complete before the attention kernel let this one start.
  const unsigned quads = count_quads(job);
  const unsigned query_items = quads * problem.heads;
  const unsigned items = schedule.plan->split_queries * query_items;
  for (unsigned item = blockIdx.x * kThreads + threadIdx.x; item < items;
       item += gridDim.x * kThreads) {
    const SplitQuery query = schedule.split_queries[item / query_items];
    const int head = item % query_items / quads;
    const int column = item % quads * Partials::kQuadColumns;
    SplitRow row(problem, results, schedule.partials, query, head, column);
    hw::wait_for_previous_kernel();
    const int has_bad_pages = schedule.plan->has_bad_pages;
    row.join_pieces();
    if (has_bad_pages == 0 || schedule.has_bad_page[query.sequence] == 0) row.store();
  }
  hw::wait_for_previous_kernel();
  if (schedule.plan->has_bad_pages != 0) spoil_bad_sequences(job);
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
