// The host's side of attention on Hopper.
#pragma once

#include <cstddef>
#include <optional>

#include "arch/cuda/attention/inputs.h"
#include "arch/sm90/attention/variants.h"
#include "arch/sm90/attention_wide/plan.h"
#include "base/hardware.h"
#include "base/workspace.h"
#include "ops/attention/plan.h"
#include "ops/attention/problem.h"
#include "ops/attention/results.h"
#include "ops/attention/schedule/layout.h"
#include "softfuse/context.h"

namespace softfuse::sm90 {

struct ForwardParams;

class ForwardPlan : public AttentionPlan {
 public:
  // For a row of variants.h, or without one for the wide kernel.
  ForwardPlan(const AttentionProblem& problem, const Hardware& hardware, const Variant* variant);

  size_t workspace_bytes() const override { return workspace_.bytes(); }
  Explanation explain() const override;
  void run(const AttentionResults& results, const Context& context) const override;

 private:
  const ForwardShape& shape() const { return variant_->shape; }
  KernelShape fused_kernel_shape(int sm_count) const;
  std::string fused_kernel_name() const;
  bool pages_take_boxes() const;
  void map_inputs(ForwardParams& params, std::byte* workspace, void* stream) const;
  void map_out(ForwardParams& params) const;

  const AttentionProblem& problem_;
  Device device_;
  const Variant* variant_;
  std::optional<wide::Plan> wide_;
  KernelShape kernel_shape_;
  WorkspaceLayout workspace_;
  ScheduleLayout layout_;
  cuda::Inputs inputs_;
};

}  // namespace softfuse::sm90
