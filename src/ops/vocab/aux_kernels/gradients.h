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
  bool can_use_kept;  // What the forward pass kept, times one factor, can stand for the whole row
};

struct GradientSource {
  SOFTFUSE_INLINE TokenGradient of(const Token& token) const {
    if (token.vocab_id == kNone) return {kNaN, kNaN, kNaN, kNaN, kNaN, 0, false};
    const TokenUpstream of = upstream_of(token.position);
    const FinishedToken finished(problem, saved, token);
    const bool is_kept_finite = problem.has_teacher() ? finished.comparison().sums.value < kInfinity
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
    return {of_softmax,
            sum.of_gap,
            sum.smoothing,
            sum.divergence,
            target_entry,
            sum.bound,
            is_kept_finite && sum.of_gap == 0 && entries_fit};
  }

  SOFTFUSE_INLINE TokenUpstream upstream_of(int position) const {
    const auto read = [&](const Rows& rows) -> double {
      return rows ? rows[position].load_float() : 0;
    };
    const IdGradients ids =
        id_gradients ? id_gradients[position] : IdGradients{read(upstream.log_prob), 0, 0};
    return {read(upstream.loss),    ids.of_target, read(upstream.lse),
            read(upstream.entropy), ids.of_others, ids.others_size};
  }

  Problem problem;
  Saved saved;
  Upstream upstream;
  const IdGradients* id_gradients;  // For each position, or null
};

// For each segment.
struct BoundGradients {
  SOFTFUSE_INLINE void run(auto team, int segment) const {
    float bound = 0;
    int unkeepable = 0;
    for_each_in(team, segments.share_of(source.saved.totals->tokens, segment), [&](int index) {
      const TokenGradient gradient = source.of(source.saved.tokens[index]);
      bound = fmaxf(bound, static_cast<float>(gradient.bound));
      unkeepable += gradient.can_use_kept ? 0 : 1;
    });
    const SegmentSum sum{.gradient_bound = max_over(team, bound),
                         .unkeepable_tokens = sum_over(team, unkeepable)};
    if (team.lane() == 0) segments.sums[segment] = sum;
  }

  GradientSource source;
  Segments segments;
};

// One item. The unit brings the largest gradient near `largest_entry`, so that neither a mean over
// many tokens nor loss scaling leaves the range of the logits' type.
struct OpenBackward {
  SOFTFUSE_INLINE void run(auto team, int /*item*/) const {
    float bound = 0;
    for_each_in(team, {0, segments.count},
                [&](int i) { bound = fmaxf(bound, segments.sums[i].gradient_bound); });
    bound = max_over(team, bound);
    const bool serves = segments.sum(team, &SegmentSum::unkeepable_tokens, segments.count) == 0;
    if (team.lane() != 0) return;
    constexpr uint32_t kExponentBits = 0x7F800000;
    const auto unit =
        bits_as<float>(bits_as<uint32_t>(fmaxf(bound / largest_entry, 0x1p-120F)) & kExponentBits);
    const bool finds_logits = keeps_logits && serves && control->logits_are_kept != 0;
    *control = {.kept_form_serves = serves ? 1 : 0,
                .tokens_to_redo = finds_logits ? 0 : totals->tokens,
                .unit = unit,
                .scaled_unit = unit * logit_scale};
  }

  Segments segments;
  const Totals* totals;
  bool keeps_logits;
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
    const double row_factor = factor * exp(static_cast<double>(token.estimate) - token.top);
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
