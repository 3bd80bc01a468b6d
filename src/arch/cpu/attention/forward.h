// Attention on the CPU: threads take tiles from the same schedule as a GPU's CTAs.
#pragma once

#include <cstddef>

#include "arch/cpu/isa.h"
#include "ops/attention/plan.h"
#include "ops/attention/problem.h"
#include "ops/attention/results.h"
#include "ops/attention/schedule/layout.h"
#include "softfuse/context.h"

namespace softfuse::cpu {

class ForwardPlan : public AttentionPlan {
 public:
  // The problem must outlive the plan.
  explicit ForwardPlan(const AttentionProblem& problem, Isa isa = best_isa());

  // Each thread's own tile is not counted: it comes from the heap.
  size_t workspace_bytes() const override { return workspace_.bytes(); }
  Explanation explain() const override;
  void run(const AttentionResults& results, const Context& context) const override;

 private:
  const AttentionProblem& problem_;
  Isa isa_;
  WorkspaceLayout workspace_;
  ScheduleLayout layout_;
};

}  // namespace softfuse::cpu
