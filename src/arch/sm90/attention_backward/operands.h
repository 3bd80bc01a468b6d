// The four tensors as the tiles read them through TMA.
#pragma once

#include <cuda.h>

#include "arch/sm90/tensor_map.h"
#include "ops/attention/backward/work.h"

namespace softfuse::backward {

struct SideMaps {
  CUtensorMap first;
  CUtensorMap second;
};

inline SideMaps map_side(const CommonParams& params, const cuda::Repack* operands, int box_rows) {
  constexpr int kLongestRun = 256;
  const cuda::RowBox box{1, box_rows, kLongestRun, params.problem.allows_tf32};
  return {cuda::make_row_map(operands[0].view, operands[0].shape, box),
          cuda::make_row_map(operands[1].view, operands[1].shape, box)};
}

}  // namespace softfuse::backward
