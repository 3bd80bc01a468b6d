// The four tensors as the tiles read them through TMA.
#pragma once

#include <cuda.h>

#include "attention/backward/gpu/operands.h"
#include "cuda/tensor_map.h"

namespace softfuse::backward {

struct SideMaps {
  CUtensorMap first;
  CUtensorMap second;
};

class MappedOperands : public Operands {
 public:
  MappedOperands(const Job& job, WorkspaceLayout& layout)
      : Operands(job, layout, cuda::RowReader::kTma), allows_tf32_(job.problem.allows_tf32) {}

  SideMaps maps(Side side, int box_rows) const {
    constexpr int kLongestRun = 256;
    const auto map = [&](int operand) {
      return cuda::make_row_map(view(side, operand), shape(side, operand),
                                {1, box_rows, kLongestRun, allows_tf32_});
    };
    return {map(0), map(1)};
  }

 private:
  bool allows_tf32_;
};

}  // namespace softfuse::backward
