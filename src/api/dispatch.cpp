#include "api/dispatch.h"

#include "api/index_checks.h"
#include "api/registry.h"
#include "ops/attention/plan.h"

namespace softfuse {

void Dispatch::run(const AttentionResults& results, const Context& context) const {
  const auto plan = Target(device, forced).plan(&Architecture::attention, problem, context);
  check_indices(problem, device, context);
  if (!problem.is_empty()) plan->run(results, context);
}

size_t Dispatch::workspace_bytes() const {
  const Context context;
  return Target(device, forced).plan(&Architecture::attention, problem, context)->workspace_bytes();
}

Explanation Dispatch::explain() const {
  const Context context;
  std::string passed_over;
  Explanation explanation = Target(device, forced)
                                .plan(&Architecture::attention, problem, context, &passed_over)
                                ->explain();
  explanation.reason += passed_over;
  return explanation;
}

}  // namespace softfuse
