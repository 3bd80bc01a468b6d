// From the upstream gradients to the coefficients of each token's logit gradients.
#pragma once

#include "ops/vocab/control.h"
#include "ops/vocab/terms.h"

namespace softfuse::vocab {

// With gap = logit - the token's top, a logit's gradient is
//   ((of_softmax + of_gap x gap) x softmax - smoothing x class weight
//    + divergence x the divergence's gradient) x slope.
struct TokenGradient {
  double of_softmax;
  double of_gap;
  double smoothing;
  double divergence;
  double of_target;   // The target's whole gradient
  double bound;       // On any logit's
  bool can_use_kept;  // The whole row follows from what the forward pass kept.
};

struct GradientSource {
  SOFTFUSE_INLINE TokenGradient of(const Token& token) const {
    if (token.vocab_id == kNone) return {kNaN, kNaN, kNaN, kNaN, kNaN, 0, false};
    const TokenUpstream of = upstream_of(token.position);
    const FinishedToken finished(problem, saved, token);
    const bool is_kept_finite = problem.has_teacher() ? finished.comparison().divergence < kInfinity
                                                      : estimate_serves(token.estimate, token.top);
    // Its sum may be 0: a shard of a vocabulary can be masked whole.
    if (of.is_zero()) return {0, 0, 0, 0, 0, 0, is_kept_finite};
    TermGradients sum;
    for_each_term(problem, [&](auto term) { term.differentiate(finished, of, sum); });

    const auto gap = max<double>(token.target_gap(), kMinExponent);
    // Written with the others' sum, where softmax - 1 would cancel.
    const double of_target = ((sum.of_softmax + sum.of_gap * gap) * exp(token.target_gap()) -
                              sum.against_target * token.others) /
                                 token.sum() -
                             sum.smoothing * problem.weight_of_class(token.vocab_id);
    const double of_softmax = sum.against_target + sum.of_softmax;
    const double target_entry = of_target * problem.rule.slope(token.target_logit);
    const bool entries_fit = fabs(target_entry) + of.other_ids_size <= 1e6 * fabs(of_softmax);
    // A softcap's slope is kept as a part of the exponential, and so hides the gap.
    const bool follows =
        converts ? sum.of_gap == 0 || problem.rule.softcap == 0 : sum.of_gap == 0 && entries_fit;
    return {of_softmax,
            sum.of_gap,
            sum.smoothing,
            sum.divergence,
            target_entry,
            sum.bound,
            is_kept_finite && follows};
  }

  SOFTFUSE_INLINE TokenUpstream upstream_of(int position) const {
    const auto read = [&](const Rows& rows) -> double {
      return rows ? rows[position].load_float() : 0;
    };
    const IdGradients ids =
        id_gradients ? id_gradients[position] : IdGradients{read(upstream.log_prob), 0, 0};
    return {upstream.of_loss(position), ids.of_target, read(upstream.lse),
            read(upstream.entropy),     ids.of_others, ids.others_size};
  }

  Problem problem;
  Saved saved;
  Upstream upstream;
  const IdGradients* id_gradients;  // For each position, or null
  bool converts;  // Kept chunks pass through `ConvertKept`. Otherwise a row has one factor.
};

// For each segment.
//
// A gap that is taken from a kept exponential has that one's rounding as its absolute error. It
// serves only where, over all tokens, the error is small beside the targets' gradients: under an
// entropy bonus, but not where the entropy is most of the loss.
struct BoundGradients {
  SOFTFUSE_INLINE void run(auto team, int segment) const {
    SegmentSum own;
    for_each_in(team, segments.share_of(tokens.value(), segment), [&](int index) {
      const Token& token = source.saved.tokens[tokens.first + index];
      const TokenGradient gradient = source.of(token);
      own.gradient_bound = fmaxf(own.gradient_bound, static_cast<float>(gradient.bound));
      own.unkeepable_tokens += gradient.can_use_kept ? 0 : 1;
      own.gap_margin += gradient.of_target * gradient.of_target;
      if (gradient.of_gap != 0) own.gap_margin -= gradient.of_gap * gradient.of_gap / token.sum();
    });
    const SegmentSum sum{.gradient_bound = max_over(team, own.gradient_bound),
                         .unkeepable_tokens = sum_over(team, own.unkeepable_tokens),
                         .gap_margin = sum_over(team, own.gap_margin)};
    if (team.lane() == 0) segments.sums[segment] = sum;
  }

  GradientSource source;
  Segments segments;
  Extent tokens;
};

// One item. The unit brings the largest gradient near `largest_entry`, so that neither a mean over
// many tokens nor loss scaling leaves the range of the logits' type.
struct OpenBackward {
  SOFTFUSE_INLINE void run(auto team, int /*item*/) const {
    float bound = 0;
    for_each_in(team, {0, segments.count},
                [&](int i) { bound = fmaxf(bound, segments.sums[i].gradient_bound); });
    bound = max_over(team, bound);
    const int unkeepable = segments.sum(team, &SegmentSum::unkeepable_tokens, segments.count);
    const double gap_margin = segments.sum(team, &SegmentSum::gap_margin, segments.count);
    if (team.lane() != 0) return;
    const bool serves = !may_redo || (unkeepable == 0 && !(gap_margin < 0));
    const bool is_intact = keeps_logits && control->logits_are_kept != 0;
    const float unit = power_of_two_below(fmaxf(bound / largest_entry, 0x1p-120F));
    *control = {.logits_are_kept = upstream.is_one ? 1 : 0,
                .kept_form_serves = serves ? 1 : 0,
                .tokens_to_redo = is_intact && serves ? 0 : tokens.first + tokens.value(),
                .rows_to_add = tokens.value() > 0 ? INT_MAX : 0,
                .unit = unit,
                .scaled_unit = unit * logit_scale,
                .early_factor = has_early_blocks && is_intact ? upstream.of_loss(0) : kNaN};
  }

  Segments segments;
  Extent tokens;
  Upstream upstream;
  bool keeps_logits;
  bool has_early_blocks;
  bool may_redo;
  float largest_entry;
  float logit_scale;
  Control* control;
};

// For each padded row of a token block. A kept chunk has the same ones whether or not it is
// computed again, so a second backward pass gives the same bits.
struct WriteRowGradients {
  SOFTFUSE_INLINE void run(int row) const {
    if (row >= tokens.value()) return write(row, 0, {FLT_MAX, 0, 0, 0, 0});
    const Token& token = source.saved.tokens[tokens.first + row];
    const TokenGradient gradient = source.of(token);
    const double unit = control->unit;
    const auto per_term = [&](double share) { return share == 0 ? 0 : share / unit / token.sum(); };
    const auto narrow = [](double value) { return static_cast<float>(value); };
    const double factor = per_term(gradient.of_softmax);
    const double target = gradient.of_target / unit;
    if (!is_kept || control->kept_form_serves == 0) {
      return write(
          row, 1,
          {token.top, narrow(factor), narrow(gradient.smoothing / unit),
           narrow(per_term(gradient.of_gap)), narrow(target), narrow(gradient.divergence / unit)});
    }
    if (source.problem.has_teacher()) {
      return write(row, narrow(gradient.divergence / unit), {token.top, 0, 0, 0, 0, 1});
    }
    const double shift = static_cast<double>(token.estimate) - token.top;
    if (source.converts) {
      const double gap_factor = per_term(gradient.of_gap);
      return write(
          row, 1,
          {token.estimate, narrow((factor + gap_factor * shift) * exp(shift)),
           narrow(gradient.smoothing / unit), narrow(gap_factor * exp(shift)), narrow(target)});
    }
    const double row_factor = factor * exp(shift);
    write(row, narrow(row_factor),
          {token.estimate, 1, 0, 0, narrow(target == 0 ? 0 : target / row_factor)});
  }

  SOFTFUSE_INLINE void write(int row, float row_factor, const RowGradient& own) const {
    row_factors[row] = row_factor;
    row_gradients[row] = own;
  }

  GradientSource source;
  const Control* control;
  Extent tokens;
  bool is_kept;
  RowGradient* row_gradients;
  float* row_factors;
};

// For each row of a chunk.
struct FixUpTargets {
  SOFTFUSE_INLINE void run(int row) const {
    if (row >= chunk.tokens.value()) return;
    const int column = tokens[chunk.tokens.first + row].column;
    if (!chunk.columns.contains(column)) return;
    logits.store(row, column - chunk.columns.begin, {{row_gradients[row].target_entry}}, 1);
  }

  Chunk chunk;
  const Token* tokens;
  const RowGradient* row_gradients;
  Matrix logits;
};

}  // namespace softfuse::vocab
