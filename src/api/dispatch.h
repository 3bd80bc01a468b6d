// From a checked problem to the plan of its back end. Running, sizing and explaining all read that
// one plan, so what is explained is what runs.
#pragma once

#include <cstddef>
#include <optional>

#include "ops/attention/problem.h"
#include "ops/attention/results.h"
#include "softfuse/context.h"

namespace softfuse {

struct Dispatch {
  void run(const AttentionResults& results, const Context& context) const;
  size_t workspace_bytes() const;
  Explanation explain() const;

  AttentionProblem problem;
  Device device;
  std::optional<Backend> forced;
};

}  // namespace softfuse
