// The backward pass on any back end: its workspace, and the order of its kernels.
#pragma once

#include "attention/backward/back_end.h"

namespace softfuse::backward {

class Pass {
 public:
  // The job has no workspace or gradients yet. The back end must outlive the pass.
  Pass(const Job& job, BackEnd& back_end);

  size_t workspace_bytes() const { return memory_.layout.bytes(); }
  void run(const Gradients& gradients, const Context& context) const;

 private:
  int64_t bias_elements() const;
  Job placed_in(std::byte* workspace, const Gradients& gradients) const;
  void prepare(const Job& job, std::byte* workspace) const;
  void run_tiles(const Job& job, std::byte* workspace) const;
  void clear_rest(const Job& job, bool has_tiles) const;

  Job job_;
  const BackEnd& back_end_;
  Memory memory_;
  size_t control_offset_;
  size_t bias_offset_;
  size_t stats_offset_;
};

}  // namespace softfuse::backward
