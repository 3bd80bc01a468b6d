// The planner's thread group on the CPU: one thread.
#pragma once

#include "ops/attention/schedule/planner.h"

namespace softfuse::cpu {

struct OneThread {
  static void for_each(int count, auto body) {
    for (int index = 0; index < count; ++index) body(index);
  }
  static int size() { return 1; }
  static Load sum(Load load) { return load; }
  static int add(int& total, int value) { return (total += value) - value; }
  static void raise(int& most, int value) { most = max(most, value); }
  static void start_offsets(int (&counts)[kQueues][kLengthClasses], int (&sums)[kQueues]) {
    for (int queue = 0; queue < kQueues; ++queue) {
      sums[queue] = 0;
      for (int& count : counts[queue]) count = add(sums[queue], count);
    }
  }
};

inline PlannerState make_plan(const Schedule& schedule, const AttentionProblem& problem) {
  PlannerState state{};
  Planner<OneThread> planner(state, schedule, problem);
  planner.count(problem.batch);
  planner.write();
  return state;
}

}  // namespace softfuse::cpu
