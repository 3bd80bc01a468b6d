// A forward call of attention, in any of its forms.
#pragma once

#include "api/boolean_bias.h"
#include "api/for_binding.h"
#include "api/index_checks.h"
#include "api/indexed_keys.h"
#include "api/registry.h"
#include "arch/cuda/sm_limit.h"
#include "ops/attention/plan.h"

namespace softfuse {

struct ForwardCall : BooleanBias, IndexedKeys, Call<AttentionProblem, AttentionPlan> {
  ForwardCall(const AttentionProblem& checked, const auto& inputs)
      : BooleanBias(inputs),
        IndexedKeys(checked, inputs),
        Call(&Architecture::attention, resolver() ? as_decodes() : joined_to(checked),
             inputs.q.device, inputs.backend) {
    reserve(plan->workspace);
    if (resolver() != nullptr) reserve_for_indices(plan->workspace);
  }

  size_t workspace_bytes() const { return plan->workspace.bytes(); }

  Explanation explain() const {
    Explanation own = plan->explain();
    if (problem.allows_fp8 && !chosen().has_8_bit_gemms)
      own.reason.insert(0, "This kernel has no 8-bit GEMMs, so nothing is rounded to 8 bits. ");
    if (resolver() != nullptr)
      own.reason += " Each query is a sequence of its own, whose named keys are pages of one key.";
    return Call::explain(own, workspace_bytes());
  }

  void run(const AttentionResults& results) {
    const bool is_indexed = resolver() != nullptr;
    check_indices(is_indexed ? resolver()->problem : problem, device(), context,
                  /*reads_every_page=*/!is_indexed);
    if (problem.is_empty()) return;
    plan->workspace.place(context);
    const cuda::SmLimit limit(problem.max_sms);
    pack(*this, context, problem.mask);
    if (is_indexed) {
      resolve(*this, context);
      const AttentionProblem decodes = as_decodes();
      problem.batch = decodes.batch;
      problem.pages = decodes.pages;
      problem.modifier = decodes.modifier;
    }
    plan->run(results, context);
  }
};

// For a caller that must not write before these have passed.
AttentionProblem check_paged_inputs(const PagedAttentionInputs& inputs,
                                    KeyCounts counts = KeyCounts::kLengths);
AttentionResults check_paged_outputs(const PagedAttentionInputs& inputs,
                                     const AttentionOutputs& outputs);

}  // namespace softfuse
