// What all kinds of tiles on a GPU have in common.
#pragma once

#include <optional>

#include "arch/cuda/attention_backward/operands.h"
#include "arch/cuda/device.h"
#include "ops/attention/backward/back_end.h"

namespace softfuse::backward {

class GpuBackEnd : public BackEnd {
 public:
  GpuBackEnd(const AttentionProblem& problem, const Hardware& hardware, const Context& context)
      : guard_(hardware.device.index),
        hardware_(hardware),
        dtype_(problem.q.dtype),
        stream_(context.stream) {}

  Scaling scaling() const override;
  void clear(std::byte* bytes, size_t count) const override;
  void run(const AuxKernel& kernel, int64_t items) const override;
  void copy_operands(std::byte* workspace) const override {
    operands_.value().repack_inputs(workspace, stream_);
  }

 protected:
  cuda::DeviceGuard guard_;
  Hardware hardware_;
  DType dtype_;
  void* stream_;
  std::optional<Operands> operands_;  // From the plan on
};

}  // namespace softfuse::backward
