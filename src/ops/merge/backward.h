// The gradients of a merge, as an auxiliary kernel (base/team.h) for each row.
#pragma once

#include "base/rows.h"
#include "base/team.h"
#include "ops/merge/problem.h"

namespace softfuse {

// `combined` has the upstream gradients.
struct MergeBackward : MergeProblem {
  int64_t items() const { return rows(); }

  SOFTFUSE_INLINE void run(auto team, int64_t row) const {
    const auto head = static_cast<int>(row % heads);
    const auto token = static_cast<int>(row / heads % tokens);
    const auto sequence = static_cast<int>(row / heads / tokens);
    const auto out = [&](const AttentionResults& of) {
      return row_of(of.out, dim, sequence, token, head);
    };
    const auto lse = [&](const AttentionResults& of) {
      return of.lse.load<float>(sequence, head, token);
    };
    const CombinedSoftmax total =
        combine(SoftmaxState::of_term(lse(a)), SoftmaxState::of_term(lse(b)));

    float dot = 0;
    for_each_in<kVecWidth>(team, {0, dim}, [&](int column) {
      const Vec8 upstream = out(combined).load(column);
      Vec8 difference = out(a).load(column);
      difference.add(out(b).load(column), -1);
      for (int i = 0; i < kVecWidth; ++i) dot += upstream.values[i] * difference.values[i];
      Vec8 share_a = upstream;
      Vec8 share_b = upstream;
      share_a.scale(total.factor_a);
      share_b.scale(total.factor_b);
      out(of_a).store(column, share_a);
      out(of_b).store(column, share_b);
    });
    dot = sum_over(team, dot);
    if (team.lane() != 0) return;
    // A side whose factor is 0 may hold anything.
    const float both = total.factor_a * total.factor_b;
    const float shift = both == 0 ? 0 : both * dot;
    const float of_lse = combined.lse ? lse(combined) : 0;
    of_a.lse.element<float>(sequence, head, token) = total.factor_a * of_lse + shift;
    of_b.lse.element<float>(sequence, head, token) = total.factor_b * of_lse - shift;
  }

  AttentionResults of_a;
  AttentionResults of_b;
};

}  // namespace softfuse
