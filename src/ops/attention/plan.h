// All that a family of kernels has to provide for the forward pass.
#pragma once

#include "base/workspace.h"
#include "ops/attention/results.h"

namespace softfuse {

// It depends on shapes, strides and options, never on what a tensor holds.
class AttentionPlan {
 public:
  virtual ~AttentionPlan() = default;

  // The kernel and the reason. The registry adds the rest.
  virtual Explanation explain() const = 0;
  // Once the workspace is placed.
  virtual void run(const AttentionResults& results, const Context& context) const = 0;

  Workspace workspace;
};

}  // namespace softfuse
