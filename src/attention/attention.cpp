// The entry points: check, choose a back end, and hand over.
#include "softfuse/attention.h"

#include "attention/cpu/forward.h"
#include "attention/problem.h"
#include "attention/sm90/forward.h"
#include "core/backend.h"
#include "core/offset_check.h"

namespace softfuse {
namespace {

// Calls `use` with the plan of the chosen back end. All three entry points come through here, so
// what is explained is what runs.
template <class Use>
auto with_plan(const AttentionInputs& inputs, const AttentionProblem& problem, Use use) {
  const Hardware hardware = choose_backend(inputs.q.device, inputs.backend);
  if constexpr (kWithCuda) {
    if (hardware.backend == Backend::kSm90) {
      return use(sm90::ForwardPlan(problem, inputs.q.device, hardware.multiprocessors));
    }
  }
  return use(cpu::ForwardPlan(problem));
}

}  // namespace

void attention(const AttentionInputs& inputs, const AttentionOutputs& outputs,
               const Context& context) {
  const AttentionProblem problem = check_inputs(inputs);
  const AttentionResults results = check_outputs(inputs, outputs);
  with_plan(inputs, problem, [&](const auto& plan) {
    check_offsets(problem.batch, inputs.q.device, context);
    if (!problem.is_empty()) plan.run(results, context);
  });
}

size_t workspace_bytes(const AttentionInputs& inputs) {
  return with_plan(inputs, check_inputs(inputs),
                   [](const auto& plan) { return plan.workspace_bytes(); });
}

Explanation explain(const AttentionInputs& inputs) {
  return with_plan(inputs, check_inputs(inputs), [](const auto& plan) { return plan.explain(); });
}

}  // namespace softfuse
