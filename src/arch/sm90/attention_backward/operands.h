// The four tensors as the tiles read them through TMA.
#pragma once

#include <cuda.h>

#include "arch/cuda/attention_backward/operands.h"
#include "arch/sm90/tensor_map.h"

namespace softfuse::backward {

struct SideMaps {
  CUtensorMap first;
  CUtensorMap second;
};

inline SideMaps map_side(const CommonParams& params, const Operands& operands, std::byte* workspace,
                         Side side, int box_rows) {
  constexpr int kLongestRun = 256;
  const auto map = [&](int operand) {
    return cuda::make_row_map(operands.view(workspace, side, operand),
                              operands.shape(side, operand),
                              {1, box_rows, kLongestRun, params.problem.allows_tf32});
  };
  return {map(0), map(1)};
}

}  // namespace softfuse::backward
