// A forward call of attention, in any of its forms.
#pragma once

#include "api/boolean_bias.h"
#include "api/for_binding.h"
#include "api/index_checks.h"
#include "api/registry.h"
#include "ops/attention/plan.h"

namespace softfuse {

struct ForwardCall : BooleanBias, Call<AttentionProblem, AttentionPlan> {
  ForwardCall(const AttentionProblem& checked, const auto& inputs)
      : BooleanBias(inputs),
        Call(&Architecture::attention, joined_to(checked), inputs.q.device, inputs.backend) {
    reserve(plan->workspace);
  }

  size_t workspace_bytes() const { return plan->workspace.bytes(); }
  Explanation explain() const { return Call::explain(plan->explain(), workspace_bytes()); }

  void run(const AttentionResults& results) {
    check_indices(problem, device(), context);
    if (problem.is_empty()) return;
    plan->workspace.place(context);
    pack(*this, context, problem.mask);
    plan->run(results, context);
  }
};

// For a caller that must not write before these have passed.
AttentionProblem check_paged_inputs(const PagedAttentionInputs& inputs,
                                    KeyCounts counts = KeyCounts::kLengths);
AttentionResults check_paged_outputs(const PagedAttentionInputs& inputs,
                                     const AttentionOutputs& outputs);

}  // namespace softfuse
