// All that a family of kernels has to provide for the forward pass.
#pragma once

#include <cstddef>

#include "ops/attention/results.h"
#include "softfuse/context.h"

namespace softfuse {

// It depends on shapes, strides and options, never on what a tensor holds.
class AttentionPlan {
 public:
  virtual ~AttentionPlan() = default;

  virtual size_t workspace_bytes() const = 0;
  virtual Explanation explain() const = 0;
  virtual void run(const AttentionResults& results, const Context& context) const = 0;
};

}  // namespace softfuse
