// Runs the forward pass again, for a caller who has kept no lse residual. Without one, large scores
// would get wrong gradients.
#pragma once

#include <algorithm>

#include "api/dispatch.h"
#include "base/workspace.h"

namespace softfuse::backward {

class RepeatedForward {
 public:
  RepeatedForward(const AttentionInputs& inputs, const AttentionProblem& problem, size_t pass_bytes)
      : forward_{problem, inputs.q.device, inputs.backend},
        rest_bytes_(std::max(pass_bytes, forward_.workspace_bytes())) {
    const int64_t row_bytes = int64_t{problem.dim_v} * size_of(problem.q.dtype);
    const int64_t tokens = problem.batch.queries.tokens;
    const int64_t heads = problem.heads;
    // A packed batch has no outer axis, but its lse is indexed by sequence.
    const int64_t outer_rows = problem.batch.is_packed() ? 0 : tokens * heads;
    constexpr int64_t kFloat = sizeof(float);
    results_.out = {
        nullptr,
        {outer_rows * row_bytes, heads * row_bytes, row_bytes, size_of(problem.q.dtype)},
        problem.q.dtype};
    results_.lse =
        results_.lse_residual = {nullptr, {outer_rows * kFloat, tokens * kFloat, kFloat}};
    const size_t rows = problem.batch.query_count() * heads;
    out_ = layout_.reserve(rows * row_bytes);
    lse_ = layout_.reserve(rows * kFloat);
    lse_residual_ = layout_.reserve(rows * kFloat);
    rest_ = layout_.reserve(rest_bytes_);
  }

  size_t workspace_bytes() const { return layout_.bytes(); }

  // Leaves the context with the rest of its workspace.
  View<3> find_lse_residual(Context& context) const {
    std::byte* const workspace = layout_.base_in(context);
    AttentionResults results = results_;
    results.out.data = workspace + out_;
    results.lse.data = workspace + lse_;
    results.lse_residual.data = workspace + lse_residual_;
    context.workspace = workspace + rest_;
    context.workspace_bytes = rest_bytes_;
    forward_.run(results, context);
    return results.lse_residual;
  }

 private:
  Dispatch forward_;
  size_t rest_bytes_;
  AttentionResults results_;
  WorkspaceLayout layout_;
  size_t out_, lse_, lse_residual_, rest_;
};

}  // namespace softfuse::backward
