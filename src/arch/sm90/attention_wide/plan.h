// The host's side of the kernel for large head dims and float32.
#pragma once

#include <cstddef>
#include <string>

#include "arch/sm90/attention_wide/cluster_shape.h"
#include "base/workspace.h"
#include "ops/attention/schedule/layout.h"

namespace softfuse::sm90 {

struct ForwardParams;

namespace wide {

class Plan {
 public:
  Plan(const AttentionProblem& problem, Device device);
  void reserve_probs(int clusters, WorkspaceLayout& workspace);

  const KernelShape& kernel_shape() const { return kernel_shape_; }
  int segment_keys() const { return cluster_.segment_blocks * kBlockKeys; }
  std::string kernel_name() const;
  std::string describe() const;

  void launch(const ForwardParams& params, std::byte* workspace, void* stream) const;

 private:
  Arithmetic arithmetic_;
  bool is_plain_;
  ClusterShape cluster_;
  KernelShape kernel_shape_;
  int64_t probs_bytes_;
  size_t probs_offset_ = 0;
};

}  // namespace wide
}  // namespace softfuse::sm90
