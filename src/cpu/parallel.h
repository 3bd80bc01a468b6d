// Spreads numbered tasks over the caller's threads.
#pragma once

#include <cstdint>
#include <functional>

#include "softfuse/context.h"

namespace softfuse::cpu {

// How many threads to use on about this many arithmetic operations. Waking one has its cost.
int count_workers(const Context& context, double operations);

// Calls `run(worker, task)` for each task, in rising order as workers come free. It must not throw.
void run_tasks(const Context& context, int workers, int64_t tasks,
               const std::function<void(int, int64_t)>& run);

}  // namespace softfuse::cpu
