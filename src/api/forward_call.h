// A forward call of attention, in any of its forms.
#pragma once

#include "api/for_binding.h"
#include "api/index_checks.h"
#include "api/registry.h"
#include "ops/attention/plan.h"

namespace softfuse {

struct ForwardCall : Call<AttentionProblem, AttentionPlan> {
  ForwardCall(const AttentionProblem& checked, const auto& inputs)
      : Call(&Architecture::attention, checked, inputs.q.device, inputs.backend) {}

  size_t workspace_bytes() const { return plan->workspace.bytes(); }
  Explanation explain() const { return Call::explain(plan->explain(), workspace_bytes()); }

  void run(const AttentionResults& results) const {
    check_indices(problem, device(), context);
    if (problem.is_empty()) return;
    plan->workspace.place(context);
    plan->run(results, context);
  }
};

// For a caller that must not write before these have passed.
AttentionProblem check_paged_inputs(const PagedAttentionInputs& inputs,
                                    KeyCounts counts = KeyCounts::kLengths);
AttentionResults check_paged_outputs(const PagedAttentionInputs& inputs,
                                     const AttentionOutputs& outputs);

}  // namespace softfuse
