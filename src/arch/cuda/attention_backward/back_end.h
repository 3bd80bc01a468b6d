// What all kinds of tiles on a GPU have in common.
#pragma once

#include <optional>

#include "arch/cuda/attention_backward/operands.h"
#include "arch/cuda/device.h"
#include "ops/attention/backward/back_end.h"

namespace softfuse::backward {

class GpuBackEnd : public BackEnd {
 public:
  GpuBackEnd(const AttentionProblem& problem, Device device, void* stream)
      : guard_(device.index), dtype_(problem.q.dtype), stream_(stream) {}

  Scaling scaling() const override;
  void clear(std::byte* bytes, size_t count) const override;
  void run(const AuxKernel& kernel, int64_t items) const override;
  void copy_operands(std::byte* workspace) const override {
    operands_.value().copy_awkward(workspace, stream_);
  }

 protected:
  cuda::DeviceGuard guard_;
  DType dtype_;
  void* stream_;
  std::optional<Operands> operands_;  // From the plan on
};

// Hopper's two kinds. The first is null if no fused kernel serves the problem.
std::unique_ptr<BackEnd> make_fused_back_end(const AttentionProblem& problem, Device device,
                                             int sm_count, void* stream);
std::unique_ptr<BackEnd> make_wide_back_end(const AttentionProblem& problem, Device device,
                                            void* stream);

}  // namespace softfuse::backward
