// The host's side of attention on Hopper.
#pragma once

#include <cstddef>

#include "attention/problem.h"
#include "attention/schedule.h"
#include "core/workspace.h"
#include "cuda/repack.h"
#include "softfuse/context.h"

namespace softfuse::sm90 {

// Depends on shapes, strides and options, never on what a tensor holds.
class ForwardPlan {
 public:
  // Throws if no kernel serves the problem, which must outlive the plan.
  ForwardPlan(const AttentionProblem& problem, Device device, int multiprocessors);

  size_t workspace_bytes() const { return workspace_.bytes(); }
  Explanation explain() const;
  void run(const AttentionResults& results, const Context& context) const;

 private:
  const AttentionProblem& problem_;
  Device device_;
  int shape_index_;
  WorkspaceLayout workspace_;
  cuda::Repack q_;
  cuda::Repack k_;
  cuda::Repack v_;
  Schedule schedule_;
  bool is_dynamic_ = false;
  size_t header_offset_ = 0;
  size_t slots_offset_ = 0;
};

}  // namespace softfuse::sm90
