#include "api/dispatch.h"

#include "api/index_checks.h"
#include "api/registry.h"
#include "arch/cpu/attention/forward.h"
#include "arch/sm80/attention/forward.h"
#include "arch/sm90/attention/forward.h"

namespace softfuse {
namespace {

template <class Use>
auto with_plan(const Dispatch& call, Use use) {
  const Hardware hardware = choose_backend(call.device, call.forced);
  if constexpr (kWithCuda) {
    if (hardware.backend == Backend::kSm90 &&
        (call.forced || sm90::ForwardPlan::is_fastest(call.problem))) {
      return use(sm90::ForwardPlan(call.problem, call.device, hardware.sm_count));
    }
    if (hardware.backend != Backend::kCpu) {
      return use(sm80::ForwardPlan(call.problem, call.device, hardware));
    }
  }
  return use(cpu::ForwardPlan(call.problem));
}

}  // namespace

void Dispatch::run(const AttentionResults& results, const Context& context) const {
  with_plan(*this, [&](const auto& plan) {
    check_indices(problem, device, context);
    if (!problem.is_empty()) plan.run(results, context);
  });
}

size_t Dispatch::workspace_bytes() const {
  return with_plan(*this, [](const auto& plan) { return plan.workspace_bytes(); });
}

Explanation Dispatch::explain() const {
  return with_plan(*this, [](const auto& plan) { return plan.explain(); });
}

}  // namespace softfuse
