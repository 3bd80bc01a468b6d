// The forward pass's last auxiliary kernels: from finished tokens to the loss and the statistics.
#pragma once

#include "ops/vocab/control.h"
#include "ops/vocab/terms.h"

namespace softfuse::vocab {

// For each segment.
struct WriteResults {
  SOFTFUSE_INLINE void run(auto team, int segment) const {
    double total = 0;
    for_each_in(team, segments.share_of(problem.positions, segment), [&](int position) {
      const TokenResults own = finish(saved.token_at[position]);
      total += own.loss;
      const auto write = [&](const Rows& rows, double value) {
        if (rows) rows[position].element<float>() = static_cast<float>(value);
      };
      if (problem.reduction == Reduction::kNone) write(results.loss, own.loss);
      if (!problem.wants_entropy) return;
      write(results.log_prob, own.log_prob);
      write(results.lse, own.lse);
      write(results.lse_residual, own.lse_residual);
      write(results.entropy, own.entropy);
      write(results.largest_logit, own.largest_logit);
      write(results.mean_logit, own.mean_logit);
      if (results.argmax) results.argmax[position].element<int64_t>() = own.argmax;
      saved.entropy[position] = static_cast<float>(own.entropy);
    });
    total = sum_over(team, total);
    if (team.lane() == 0) segments.sums[segment].loss = total;
  }

  SOFTFUSE_INLINE TokenResults finish(int index) const {
    TokenResults own;
    if (index == kNone) return own;
    const FinishedToken token(problem, saved, saved.tokens[index]);
    for_each_term(problem,
                  [&](auto term) { term.finish(token, extras ? extras + index : nullptr, own); });
    if (token.vocab_id == kNone) own.loss = kNaN;
    return own;
  }

  Problem problem;
  Segments segments;
  Saved saved;
  const TokenExtras* extras;
  Results results;
};

// One item.
struct ReduceLoss {
  SOFTFUSE_INLINE void run(auto team, int /*item*/) const {
    const double total = segments.sum(team, &SegmentSum::loss, segments.count);
    if (team.lane() == 0) *loss = static_cast<float>(total);
  }

  Segments segments;
  float* loss;
};

}  // namespace softfuse::vocab
