#include "arch/cpu/parallel.h"

#include <algorithm>
#include <atomic>
#include <thread>
#include <vector>

#include "base/errors.h"

namespace softfuse::cpu {

int count_workers(const Context& context, double operations) {
  constexpr double kOperationsWorthAThread = 1 << 17;
  require(context.threads >= 0, "threads is ", context.threads, "; it must not be negative");
  const double threads = context.threads > 0 ? static_cast<unsigned>(context.threads)
                                             : std::thread::hardware_concurrency();
  return static_cast<int>(std::max(std::min(threads, operations / kOperationsWorthAThread), 1.0));
}

void run_tasks(const Context& context, int workers, int64_t tasks,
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

}  // namespace softfuse::cpu
