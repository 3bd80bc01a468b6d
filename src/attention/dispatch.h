// From a checked problem to the plan of its back end. Running, sizing and explaining all come
// through here, so what is explained is what runs.
#pragma once

#include <optional>

#include "attention/cpu/forward.h"
#include "attention/problem.h"
#include "attention/sm90/forward.h"
#include "core/backend.h"

namespace softfuse {

template <class Use>
auto with_plan(const AttentionProblem& problem, Device device, std::optional<Backend> forced,
               Use use) {
  const Hardware hardware = choose_backend(device, forced);
  if constexpr (kWithCuda) {
    if (hardware.backend == Backend::kSm90) {
      return use(sm90::ForwardPlan(problem, device, hardware.multiprocessors));
    }
  }
  return use(cpu::ForwardPlan(problem));
}

}  // namespace softfuse
