// The operators that make one pass over rows, on the CPU.
#include "arch/cpu/architecture.h"
#include "arch/cpu/merge/kernel.h"
#include "arch/cpu/parallel.h"
#include "ops/attention/dequantise.h"
#include "ops/attention/mask/packing.h"
#include "ops/kv_cache/key_indices.h"
#include "ops/kv_cache/quantise.h"
#include "ops/kv_cache/uniform_step.h"
#include "ops/kv_cache/write_problem.h"

namespace softfuse::cpu {
namespace {

void run(const WriteProblem& problem, const Context& context) {
  problem.with_vecs([&](auto element, auto stored, auto width) {
    for_each_row(context, problem.rows(), 2 * problem.widest(), [&](int64_t row) {
      problem.write<decltype(element), decltype(stored), decltype(width)::value>(
          row, 0, problem.widest() / width());
    });
  });
}

void run(const MergeProblem& problem, const Context& context) {
  const int64_t rows = problem.items();
  auto* const kernel = with_isa(best_isa(), [](auto isa) { return &merge_rows<isa()>; });
  run_tasks(context, count_workers(context, 2.0 * static_cast<double>(rows) * problem.dim),
            ceil_div<int64_t>(rows, kMergeRows), [&](int /*worker*/, int64_t task) {
              const int64_t first = task * kMergeRows;
              kernel(problem, first, static_cast<int>(min<int64_t>(rows - first, kMergeRows)));
            });
}

void run(const auto& kernel, const Context& context) {
  run_aux_kernel(context, kernel, kernel.items());
}

}  // namespace

void run_rows(RowWork work, Device /*device*/, const Context& context) {
  std::visit([&](const auto* chosen) { run(*chosen, context); }, work);
}

}  // namespace softfuse::cpu
