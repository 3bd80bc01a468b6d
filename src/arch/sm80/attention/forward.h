// The host's side of attention on Ampere and later GPUs.
#pragma once

#include <cstddef>

#include "arch/cuda/attention/inputs.h"
#include "arch/sm80/attention/params.h"
#include "base/hardware.h"
#include "ops/attention/plan.h"

namespace softfuse::sm80 {

class ForwardPlan : public AttentionPlan {
 public:
  ForwardPlan(const AttentionProblem& problem, const Hardware& hardware, const Context& context);

  size_t workspace_bytes() const override { return workspace_.bytes(); }
  Explanation explain() const override;
  void run(const AttentionResults& results, const Context& context) const override;

 private:
  const ForwardShape& shape() const { return variant_->shape; }
  KernelShape kernel_shape_for(int sm_count) const;
  bool is_plain() const;
  bool pages_are_vectorized() const;

  const AttentionProblem& problem_;
  Device device_;
  const Variant* variant_;
  mma::Occupancy occupancy_;
  KernelShape kernel_shape_;
  WorkspaceLayout workspace_;
  ScheduleLayout layout_;
  cuda::Inputs inputs_;
};

}  // namespace softfuse::sm80
