// The copies of q, k and v that a forward kernel needs.
#pragma once

#include <string>
#include <utility>

#include "arch/cuda/repack.h"
#include "base/errors.h"
#include "ops/attention/problem.h"

namespace softfuse::cuda {

inline constexpr const char* kUnalignedRows = " rows are not contiguous and 16-byte aligned.";

struct Inputs {
  Inputs(const AttentionProblem& problem, WorkspaceLayout& workspace, cuda::RowReader reader)
      : q(problem.q, problem.query_shape(problem.dim), workspace, reader),
        k(problem.k, problem.key_shape(problem.dim), workspace, reader),
        v(problem.v, problem.key_shape(problem.dim_v), workspace, reader) {}

  std::string describe() const {
    std::string description;
    for (const auto& [repack, name] :
         {std::pair{&q, 'q'}, std::pair{&k, 'k'}, std::pair{&v, 'v'}}) {
      if (repack->is_needed())
        description += text(' ', name, " is copied first, since its", kUnalignedRows);
    }
    return description;
  }

  static std::string describe_unaligned_caches() {
    return text(" The caches are read an element at a time, which is slow, since their",
                kUnalignedRows);
  }

  cuda::Repack q;
  cuda::Repack k;
  cuda::Repack v;
};

}  // namespace softfuse::cuda
