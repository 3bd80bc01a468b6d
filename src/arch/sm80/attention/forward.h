// The host's side of attention on Ampere and later GPUs.
#pragma once

#include <cstddef>

#include "arch/cuda/attention/inputs.h"
#include "arch/sm80/attention/params.h"

namespace softfuse::sm80 {

// Depends on shapes, strides and options, never on what a tensor holds.
class ForwardPlan {
 public:
  // The problem must outlive the plan.
  ForwardPlan(const AttentionProblem& problem, Device device, const Hardware& hardware);

  size_t workspace_bytes() const { return workspace_.bytes(); }
  Explanation explain() const;
  void run(const AttentionResults& results, const Context& context) const;

 private:
  const ForwardShape& shape() const { return kShapes[shape_index_]; }
  KernelShape kernel_shape_for(int sm_count) const;
  bool is_plain() const;
  bool pages_are_vectorized() const;

  const AttentionProblem& problem_;
  Device device_;
  int shape_index_;
  mma::Occupancy occupancy_;
  KernelShape kernel_shape_;
  WorkspaceLayout workspace_;
  ScheduleLayout layout_;
  cuda::Inputs inputs_;
};

}  // namespace softfuse::sm80
