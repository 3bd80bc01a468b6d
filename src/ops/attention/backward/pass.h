// The backward pass on any back end: its workspace, and the order of its kernels.
#pragma once

#include "ops/attention/backward/back_end.h"

namespace softfuse::backward {

class Pass {
 public:
  // The params have no workspace or gradients yet. The back end must outlive the pass.
  Pass(const CommonParams& params, BackEnd& back_end);

  size_t workspace_bytes() const { return memory_.layout.bytes(); }
  void run(const View<3>& lse_residual, const Gradients& gradients, const Context& context) const;

 private:
  // In the workspace. Those up to the back end's own start as zeros.
  struct Regions {
    size_t control, bias_sums, sink_sums, magnitudes, work_counters;
    size_t sequences, stats, references;
  };

  int64_t bias_elements() const;
  bool has_tiles() const;
  CommonParams placed_in(std::byte* workspace, const Gradients& gradients) const;
  void open_batch(const CommonParams& params, std::byte* workspace) const;
  void clear_chunk(std::byte* workspace) const;
  void run_chunk(const CommonParams& params, std::byte* workspace) const;
  void run_chunks(CommonParams params, std::byte* workspace) const;
  void clear_rest(const CommonParams& params) const;

  CommonParams params_;
  const BackEnd& back_end_;
  Memory memory_;
  Regions regions_;
};

}  // namespace softfuse::backward
