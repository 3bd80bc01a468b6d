// A float bias as TMA reads it, in either pass.
#pragma once

#include <cstdlib>

#include "arch/cuda/attention/variants.h"
#include "arch/sm90/bias_box.h"
#include "arch/sm90/tensor_map.h"

namespace softfuse::sm90 {

class BiasMap {
 public:
  // Whether the problem is one for `Scores::kBiased`, in a kernel that takes elements of this size.
  static bool serves(const AttentionProblem& problem, int widest_bytes, bool aligns_end) {
    const ScoreModifier& modifier = problem.modifier;
    const View<4>& bias = modifier.bias;
    if (!bias || !modifier.is_plain_but_for_bias() || size_of(bias.dtype) > widest_bytes ||
        bias.stride_bytes[3] == 0)
      return false;
    if (cuda::tma_can_address(bias) && bias_lead(problem, aligns_end) == 0) return true;
    // A view whose elements overlap, such as that of a Toeplitz matrix, is not blown up to a copy.
    const int sizes[] = {problem.batch.size(), problem.heads, problem.batch.queries.tokens,
                         problem.batch.keys.tokens};
    double copied = size_of(bias.dtype);
    double spanned = copied;
    for (int axis = 0; axis < 4; ++axis) {
      if (bias.stride_bytes[axis] != 0) copied *= sizes[axis];
      spanned += std::abs(static_cast<double>(bias.stride_bytes[axis])) * (sizes[axis] - 1);
    }
    return copied <= spanned;
  }

  void plan(const AttentionProblem& problem, bool aligns_end, Workspace& workspace) {
    View<4> rows = problem.modifier.bias;
    std::swap(rows.stride_bytes[1], rows.stride_bytes[2]);
    copy_.plan(rows, problem.query_shape(problem.batch.keys.tokens), workspace,
               cuda::RowReader::kTma, bias_lead(problem, aligns_end));
  }

  void copy(void* stream) const { copy_.run(stream); }

  // The axes are those of q's map, with keys for columns.
  CUtensorMap map(BiasBox box) const {
    constexpr int kLongestRun = 256;
    return cuda::make_row_map(copy_.view, copy_.shape, {box.heads, box.queries, kLongestRun});
  }

  const char* describe() const {
    return copy_.is_needed()
               ? " The bias is copied first, since its rows are not contiguous and 16-byte aligned."
               : "";
  }

 private:
  cuda::Repack copy_;
};

}  // namespace softfuse::sm90
