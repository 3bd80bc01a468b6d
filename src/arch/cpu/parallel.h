// Spreads numbered tasks over the caller's threads.
#pragma once

#include <cstdint>
#include <functional>

#include "base/portable.h"
#include "softfuse/context.h"

namespace softfuse::cpu {

// How many threads to use on about this many arithmetic operations. Waking one has its cost.
int count_workers(const Context& context, double operations);

// Calls `run(worker, task)` for each task, in rising order as workers come free. It must not throw.
void run_tasks(const Context& context, int workers, int64_t tasks,
               const std::function<void(int, int64_t)>& run);

// Calls `body(row)` for rows that each take about `row_operations`.
void for_each_row(const Context& context, int64_t rows, int row_operations, auto body) {
  constexpr int64_t kTaskRows = 64;
  const int workers = count_workers(context, static_cast<double>(rows) * row_operations);
  run_tasks(context, workers, ceil_div(rows, kTaskRows), [&](int /*worker*/, int64_t task) {
    const int64_t end = min(rows, (task + 1) * kTaskRows);
    for (int64_t row = task * kTaskRows; row < end; ++row) body(row);
  });
}

}  // namespace softfuse::cpu
