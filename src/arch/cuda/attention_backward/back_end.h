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
      : guard_(hardware.device.index),
        hardware_(hardware),
        dtype_(problem.q.dtype),
        context_(context) {}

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
    const AttentionProblem& problem = params.problem;
    operands_[0].plan(problem.q, problem.query_shape(problem.dim), workspace, reader);
    operands_[1].plan(params.upstream.out, problem.query_shape(problem.dim_v), workspace, reader);
    operands_[2].plan(problem.k, problem.key_shape(problem.dim), workspace, reader);
    operands_[3].plan(problem.v, problem.key_shape(problem.dim_v), workspace, reader);
  }

  cuda::DeviceGuard guard_;
  const Hardware& hardware_;
  DType dtype_;
  const Context& context_;
  cuda::Repack operands_[4];
};

}  // namespace softfuse::backward
