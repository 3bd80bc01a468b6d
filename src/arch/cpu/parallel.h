// Spreads numbered tasks over the caller's threads.
#pragma once

#include <algorithm>
#include <atomic>
#include <functional>
#include <thread>
#include <vector>

#include "base/errors.h"
#include "base/team.h"

namespace softfuse::cpu {

// How many threads to use on about this many arithmetic operations. Waking one has its cost.
inline int count_workers(const Context& context, double operations) {
  constexpr double kOperationsWorthAThread = 1 << 17;
  require(context.threads >= 0, "threads is ", context.threads, "; it must not be negative");
  const double threads = context.threads > 0 ? static_cast<unsigned>(context.threads)
                                             : std::thread::hardware_concurrency();
  return static_cast<int>(std::max(std::min(threads, operations / kOperationsWorthAThread), 1.0));
}

// Calls `run(worker, task)` for each task, in rising order as workers come free. It must not throw.
inline void run_tasks(const Context& context, int workers, int64_t tasks,
                      const std::function<void(int, int64_t)>& run) {
  std::atomic<int> next_worker = 0;
  std::atomic<int64_t> next_task = 0;
  const auto work = [&] {
    const int worker = next_worker++;
    for (int64_t task = next_task++; task < tasks; task = next_task++) run(worker, task);
  };
  if (workers > 1 && context.thread_pool) return context.thread_pool(workers, work);

  std::vector<std::jthread> helpers;
  for (int worker = 1; worker < workers; ++worker) helpers.emplace_back(work);
  work();
}

// Calls `body(row)` for rows that each take about `row_operations`.
void for_each_row(const Context& context, int64_t rows, int row_operations, auto body) {
  constexpr int64_t kTaskRows = 64;
  const int workers = count_workers(context, static_cast<double>(rows) * row_operations);
  run_tasks(context, workers, ceil_div(rows, kTaskRows), [&](int /*worker*/, int64_t task) {
    const int64_t end = min(rows, (task + 1) * kTaskRows);
    for (int64_t row = task * kTaskRows; row < end; ++row) body(row);
  });
}

void run_aux_kernel(const Context& context, const auto& kernel, int64_t items,
                    int item_operations = 256) {
  for_each_row(context, items, item_operations,
               [&](int64_t item) { run_item(kernel, Solo{}, item); });
}

}  // namespace softfuse::cpu
