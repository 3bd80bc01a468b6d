// The four tensors that the tiles read through TMA.
#pragma once

#include <cuda.h>

#include <array>

#include "attention/backward/work.h"
#include "cuda/repack.h"
#include "cuda/tensor_map.h"

namespace softfuse::backward {

// q and the upstream out, or k and v.
struct SideMaps {
  CUtensorMap first;
  CUtensorMap second;
};

class Operands {
 public:
  // Reserves room for those that must be copied.
  Operands(const Job& job, WorkspaceLayout& layout)
      : shapes_{job.problem.query_shape(job.problem.dim),
                job.problem.query_shape(job.problem.dim_v), job.problem.key_shape(job.problem.dim),
                job.problem.key_shape(job.problem.dim_v)},
        repacks_{{{job.problem.q, shapes_[0], layout},
                  {job.upstream.out, shapes_[1], layout},
                  {job.problem.k, shapes_[2], layout},
                  {job.problem.v, shapes_[3], layout}}},
        allows_tf32_(job.problem.allows_tf32) {}

  // Before `maps`.
  void copy_awkward(std::byte* workspace, void* stream) {
    for (size_t i = 0; i < views_.size(); ++i) views_[i] = repacks_[i].run(workspace, stream);
  }

  SideMaps maps(Side side, int box_rows) const {
    constexpr int kLongestRun = 256;
    const auto map = [&](size_t i) {
      return cuda::make_row_map(views_[i], shapes_[i], {1, box_rows, kLongestRun, allows_tf32_});
    };
    return side == Side::kQueries ? SideMaps{map(0), map(1)} : SideMaps{map(2), map(3)};
  }

 private:
  std::array<std::array<int, 4>, 4> shapes_;
  std::array<cuda::Repack, 4> repacks_;
  std::array<View<4>, 4> views_;
  bool allows_tf32_;
};

}  // namespace softfuse::backward
