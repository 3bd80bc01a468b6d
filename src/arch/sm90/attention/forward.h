// The host's side of attention on Hopper.
#pragma once

#include <cstddef>
#include <optional>

#include "arch/cuda/attention/inputs.h"
#include "arch/sm90/attention/shapes.h"
#include "arch/sm90/attention_wide/plan.h"
#include "base/workspace.h"
#include "ops/attention/problem.h"
#include "ops/attention/results.h"
#include "ops/attention/schedule/layout.h"
#include "softfuse/context.h"

namespace softfuse::sm90 {

struct ForwardParams;

// Depends on shapes, strides and options, never on what a tensor holds.
class ForwardPlan {
 public:
  static bool is_fastest(const AttentionProblem& problem);
  // Throws if no kernel serves the problem, which must outlive the plan.
  ForwardPlan(const AttentionProblem& problem, Device device, int sm_count);

  size_t workspace_bytes() const { return workspace_.bytes(); }
  Explanation explain() const;
  void run(const AttentionResults& results, const Context& context) const;

 private:
  const ForwardShape& shape() const { return shapes_for(source_)[shape_index_]; }
  KernelShape fused_kernel_shape(int sm_count) const;
  std::string fused_kernel_name() const;
  bool pages_take_boxes() const;
  void map_inputs(ForwardParams& params, std::byte* workspace, void* stream) const;
  void map_out(ForwardParams& params) const;

  const AttentionProblem& problem_;
  Device device_;
  Source source_;
  int shape_index_;  // Of the fused kernel, unless there is a wide plan
  std::optional<wide::Plan> wide_;
  KernelShape kernel_shape_;
  WorkspaceLayout workspace_;
  ScheduleLayout layout_;
  cuda::Inputs inputs_;
};

}  // namespace softfuse::sm90
