// The forward pass's last auxiliary kernels: from finished tokens to the loss and the statistics.
#pragma once

#include <climits>

#include "base/team.h"
#include "ops/vocab/control.h"
#include "ops/vocab/records.h"

namespace softfuse::vocab {

// For each segment.
struct WriteResults {
  SOFTFUSE_INLINE void run(auto team, int segment) const {
    double total = 0;
    for_each_in(team, segments.share_of(problem.positions, segment), [&](int position) {
      const int index = saved.token_at[position];
      const double loss = index == kNone ? 0 : loss_of(index);
      total += loss;
      if (problem.reduction == Reduction::kNone) write(results.loss, position, loss);
      if (problem.wants_stats) write_stats(position, index);
    });
    total = sum_over(team, total);
    if (team.lane() == 0) segments.sums[segment].loss = total;
  }

  SOFTFUSE_INLINE double loss_of(int index) const {
    const Token& token = saved.tokens[index];
    const Totals& totals = *saved.totals;
    if (token.vocab_id == kNone) return kNaN;
    double loss =
        -(1 - problem.smoothing) * problem.weight_of_class(token.vocab_id) * token.log_prob();
    if (problem.smoothing > 0) {
      const double past_estimate =
          static_cast<double>(token.top) - token.estimate + token.log_sum();
      loss += problem.smoothing / problem.vocab_size *
              (totals.class_weights * past_estimate - extras[index].weighted_logits);
    }
    return loss * totals.loss_factor +
           problem.z_loss * token.lse() * token.lse() * totals.z_loss_factor;
  }

  SOFTFUSE_INLINE void write_stats(int position, int index) const {
    double log_prob = 0;
    double lse = 0;
    double lse_residual = 0;
    double entropy = 0;
    int argmax = kNone;
    if (index != kNone) {
      const Token& token = saved.tokens[index];
      // A masked target adds nothing, where multiplying would be NaN.
      const double gap = max(token.target_gap(), -1e3);
      log_prob = token.log_prob();
      lse = token.lse();
      const double rounded = static_cast<float>(lse);
      if (fabs(rounded) < HUGE_VAL) lse_residual = (token.top - rounded) + token.log_sum();
      entropy = token.log_sum() - (extras[index].moment + gap * exp(gap)) / token.sum();
      if (extras[index].argmax != INT_MAX) argmax = extras[index].argmax;
    }
    write(results.log_prob, position, log_prob);
    write(results.lse, position, lse);
    write(results.entropy, position, entropy);
    saved.entropy[position] = static_cast<float>(entropy);
    results.argmax[position].element<int64_t>() = argmax;
    if (results.lse_residual) write(results.lse_residual, position, lse_residual);
    if (results.largest_logit) {
      write(results.largest_logit, position, index == kNone ? 0 : extras[index].largest);
    }
  }

  SOFTFUSE_INLINE static void write(const Rows& rows, int position, double value) {
    rows[position].element<float>() = static_cast<float>(value);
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
