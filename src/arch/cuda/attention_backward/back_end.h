// What all kinds of tiles on a GPU have in common.
#pragma once

#include "arch/cuda/device.h"
#include "arch/cuda/repack.h"
#include "ops/attention/backward/back_end.h"
#include "ops/attention/backward/work.h"

namespace softfuse::backward {

class GpuBackEnd : public BackEnd {
 public:
  GpuBackEnd(const AttentionProblem& problem, const Hardware& hardware, const Context& context)
      : problem_(problem), hardware_(hardware), context_(context) {}

  Scaling scaling() const override;
  void run(const AuxKernel& kernel, int64_t items) const override;
  void copy_operands() const override {
    for (const cuda::Repack& operand : operands_) operand.run(context_.stream);
  }

  // A side's two operands are q and dO, or k and v. Each is copied if the tiles cannot read it.
  const cuda::Repack* operands_of(Side side) const {
    return operands_ + (side == Side::kKeys ? 2 : 0);
  }

 protected:
  void plan_operands(const CommonParams& params, Workspace& workspace, cuda::RowReader reader) {
    operands_[0].plan(problem_.q, problem_.query_shape(problem_.dim), workspace, reader);
    operands_[1].plan(params.upstream.out, problem_.query_shape(problem_.dim_v), workspace, reader);
    operands_[2].plan(problem_.k, problem_.key_shape(problem_.dim), workspace, reader);
    operands_[3].plan(problem_.v, problem_.key_shape(problem_.dim_v), workspace, reader);
  }

  const AttentionProblem& problem_;
  const Hardware& hardware_;
  cuda::DeviceGuard guard_{hardware_.device.index};
  DType dtype_ = problem_.q.dtype;
  const Context& context_;
  cuda::Repack operands_[4];
};

}  // namespace softfuse::backward
