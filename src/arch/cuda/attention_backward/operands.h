// The four tensors that the tiles read, each copied first if they could not read it in place.
#pragma once

#include <array>

#include "arch/cuda/repack.h"
#include "ops/attention/backward/work.h"

namespace softfuse::backward {

class Operands {
 public:
  Operands(const CommonParams& params, WorkspaceLayout& layout, cuda::RowReader reader)
      : shapes_{params.problem.query_shape(params.problem.dim),
                params.problem.query_shape(params.problem.dim_v),
                params.problem.key_shape(params.problem.dim),
                params.problem.key_shape(params.problem.dim_v)},
        repacks_{{{params.problem.q, shapes_[0], layout, reader},
                  {params.upstream.out, shapes_[1], layout, reader},
                  {params.problem.k, shapes_[2], layout, reader},
                  {params.problem.v, shapes_[3], layout, reader}}} {}

  void repack_inputs(std::byte* workspace, void* stream) const {
    for (const cuda::Repack& repack : repacks_) repack.run(workspace, stream);
  }

  // A side's operands are q and dO, or k and v.
  View<4> view(std::byte* workspace, Side side, int operand) const {
    return repacks_[index_of(side, operand)].view_in(workspace);
  }
  const std::array<int, 4>& shape(Side side, int operand) const {
    return shapes_[index_of(side, operand)];
  }

 private:
  static size_t index_of(Side side, int operand) { return (side == Side::kKeys ? 2 : 0) + operand; }

  std::array<std::array<int, 4>, 4> shapes_;
  std::array<cuda::Repack, 4> repacks_;
};

}  // namespace softfuse::backward
