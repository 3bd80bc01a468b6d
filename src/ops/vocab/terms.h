// The terms of the loss and of its statistics. Each states what it sums over a token's logits, and
// what it adds to their gradients. row_reducer.h and the auxiliary kernels call them on every back
// end.
#pragma once

#include "ops/vocab/gemms.h"

namespace softfuse::vocab {

// Some of a token's tiles in a chunk, which are about to be added to it.
struct TokenTiles {
  // Calls `visit(tile, its place)`.
  SOFTFUSE_INLINE void for_each(auto team, auto visit) const {
    SOFTFUSE_UNROLL_BY_4
    for (int tile = indices.begin + team.lane(); tile < indices.end; tile += team.kLanes)
      visit(tile, gemm.place_of(tile, row));
  }

  const ForwardGemm& gemm;
  const Token& token;
  int row;
  Range indices;
  float largest = -kInfinity;  // Of their logits
  float top = 0;               // The token's, once they are added
};

struct FinishedToken : Token {
  SOFTFUSE_INLINE FinishedToken(const Problem& call, const Saved& kept, const Token& token)
      : Token(token), problem(call), saved(kept), totals(*kept.totals) {}

  SOFTFUSE_INLINE const Comparison& comparison() const {
    return saved.comparisons[saved.token_at[position]];
  }

  const Problem& problem;
  const Saved& saved;
  const Totals& totals;
};

// Those of an ignored position stay as they are here.
struct TokenResults {
  double loss = 0, log_prob = 0, lse = 0, lse_residual = 0, entropy = 0;
  double largest_logit = 0, mean_logit = 0;
  int argmax = kNone;
};

struct TokenUpstream {
  SOFTFUSE_INLINE bool is_zero() const {
    return loss == 0 && log_prob == 0 && lse == 0 && entropy == 0 && other_ids_size == 0;
  }

  double loss, log_prob, lse, entropy;
  double other_ids = 0, other_ids_size = 0;  // As in `IdGradients`
};

// With gap = logit - the token's top, the terms together give a logit the gradient
//   (of_softmax + of_gap x gap) x softmax + against_target x (softmax - 1 at the target)
//   - smoothing x class weight + divergence x the divergence's gradient.
struct TermGradients {
  double of_softmax = 0, of_gap = 0, against_target = 0, smoothing = 0, divergence = 0;
  double bound = 0;  // On its size
};

// A term defines those of these that it needs.
struct Term {
  // In a GEMM's epilogue, on a `RowReducer`: while the logits past the vocabulary are still 0, once
  // they are -inf, and once the target's is too.
  SOFTFUSE_INLINE static void sum_padded(auto& /*rows*/) {}
  SOFTFUSE_INLINE static void sum_all(auto& /*rows*/) {}
  SOFTFUSE_INLINE static void sum_others(auto& /*rows*/) {}
  // Adds those sums to the token's. Only the first lane's result counts.
  SOFTFUSE_INLINE static void combine(auto /*team*/, const TokenTiles& /*tiles*/,
                                      TokenExtras& /*total*/) {}
  // Adds to the token's loss, and sets its statistics.
  SOFTFUSE_INLINE static void finish(const FinishedToken& /*token*/, const TokenExtras* /*extras*/,
                                     TokenResults& /*results*/) {}
  // Adds to the coefficients of the gradient.
  SOFTFUSE_INLINE static void differentiate(const FinishedToken& /*token*/,
                                            const TokenUpstream& /*of*/, TermGradients& /*sum*/) {}
};

// -log softmax of the target. The row reducer sums its exponentials for every call.
struct Likelihood : Term {
  SOFTFUSE_INLINE static double weight(const FinishedToken& token) {
    return (1 - token.problem.smoothing) * token.problem.weight_of_class(max(token.vocab_id, 0)) *
           token.totals.loss_factor;
  }

  SOFTFUSE_INLINE static void finish(const FinishedToken& token, const TokenExtras* /*extras*/,
                                     TokenResults& results) {
    results.log_prob = token.log_prob();
    results.loss -= weight(token) * results.log_prob;
  }

  SOFTFUSE_INLINE static void differentiate(const FinishedToken& token, const TokenUpstream& of,
                                            TermGradients& sum) {
    sum.against_target = (of.loss == 0 ? 0 : of.loss * weight(token)) - of.log_prob;
    sum.bound += fabs(sum.against_target);
  }
};

// The lse, and the z-loss, which is its square.
struct LogSumExp : Term {
  SOFTFUSE_INLINE static void finish(const FinishedToken& token, const TokenExtras* /*extras*/,
                                     TokenResults& results) {
    results.lse = token.lse();
    const double rounded = static_cast<float>(results.lse);
    if (fabs(rounded) < HUGE_VAL) results.lse_residual = (token.top - rounded) + token.log_sum();
    results.loss += token.problem.z_loss * results.lse * results.lse * token.totals.z_loss_factor;
  }

  SOFTFUSE_INLINE static void differentiate(const FinishedToken& token, const TokenUpstream& of,
                                            TermGradients& sum) {
    const double of_lse =
        of.lse + of.loss * 2 * token.problem.z_loss * token.lse() * token.totals.z_loss_factor;
    sum.of_softmax += of_lse;
    sum.bound += fabs(of_lse);
  }
};

// The log-probabilities of a token's ids, but for the target. aux_kernels/ids.h has their values,
// and the gradients of their own logits.
struct OtherIds : Term {
  SOFTFUSE_INLINE static void differentiate(const FinishedToken& /*token*/, const TokenUpstream& of,
                                            TermGradients& sum) {
    sum.of_softmax -= of.other_ids;
    sum.bound += of.other_ids_size;
  }
};

// -log softmax, averaged over the vocabulary. The same sum gives the mean logit.
struct Smoothing : Term {
  SOFTFUSE_INLINE static void sum_padded(auto& rows) {
    if (!rows.gemm.columns.class_weight) return;
    if (!rows.gemm.columns.weights_differ && !rows.logits.has_tail()) {
      return rows.sum(&TileExtras::weighted_logits,
                      [&](auto logit, int row, int) { return logit - rows.estimates[row]; });
    }
    rows.sum(&TileExtras::weighted_logits, [&](auto logit, int row, int column) {
      return rows.logits.class_weight(column) * (logit - rows.estimates[row]);
    });
  }

  SOFTFUSE_INLINE static void combine(auto team, const TokenTiles& tiles, TokenExtras& total) {
    if (!tiles.gemm.columns.class_weight) return;
    double sum = 0;
    tiles.for_each(team,
                   [&](int, int64_t place) { sum += tiles.gemm.extras[place].weighted_logits; });
    total.weighted_logits += sum_over(team, sum);
  }

  SOFTFUSE_INLINE static double weight(const FinishedToken& token) {
    return token.problem.smoothing / token.problem.vocab_size * token.totals.loss_factor;
  }

  SOFTFUSE_INLINE static void finish(const FinishedToken& token, const TokenExtras* extras,
                                     TokenResults& results) {
    if (token.problem.wants_mean_logit) {
      const double past_estimate = extras->weighted_logits / token.problem.vocab_size;
      results.mean_logit = token.estimate + (token.estimate == -kInfinity ? 0 : past_estimate);
    }
    if (token.problem.smoothing == 0) return;
    const double past_estimate = static_cast<double>(token.top) - token.estimate + token.log_sum();
    results.loss +=
        weight(token) * (token.totals.class_weights * past_estimate - extras->weighted_logits);
  }

  SOFTFUSE_INLINE static void differentiate(const FinishedToken& token, const TokenUpstream& of,
                                            TermGradients& sum) {
    sum.smoothing = of.loss == 0 ? 0 : of.loss * weight(token);
    sum.of_softmax += sum.smoothing * token.totals.class_weights;
    sum.bound += 2 * fabs(sum.smoothing * token.totals.class_weights);
  }
};

// The largest logit, and the lowest id that has it.
struct Argmax : Term {
  SOFTFUSE_INLINE static void sum_all(auto& rows) {
    if (rows.gemm.columns.vocab_id)
      rows.record(rows.gemm.extras, &TileExtras::argmax, rows.logits.least_ids_at(rows.tops));
  }

  SOFTFUSE_INLINE static void combine(auto team, const TokenTiles& tiles, TokenExtras& total) {
    if (!tiles.gemm.columns.vocab_id) return;
    int argmax = INT_MAX;
    tiles.for_each(team, [&](int, int64_t place) {
      if (tiles.gemm.sums[place].top == tiles.largest)
        argmax = min(argmax, tiles.gemm.extras[place].argmax);
    });
    argmax = team.reduce(argmax, [](int a, int b) { return min(a, b); });
    if (tiles.largest > total.largest ||
        (tiles.largest == total.largest && argmax < total.argmax)) {
      total.largest = tiles.largest;
      total.argmax = argmax;
    }
  }

  SOFTFUSE_INLINE static void finish(const FinishedToken& token, const TokenExtras* extras,
                                     TokenResults& results) {
    if (!token.problem.wants_argmax) return;
    results.largest_logit = extras->largest;
    if (extras->argmax != INT_MAX) results.argmax = extras->argmax;
  }
};

struct Entropy : Term {
  SOFTFUSE_INLINE static void sum_others(auto& rows) {
    if (!rows.gemm.sums_moments) return;
    rows.sum(&TileExtras::moment, [&](auto logit, int row, int) {
      const auto gap = rows.logits.at_least(logit - rows.references[row], kMinExponent);
      return rows.logits.exp(gap) * gap;
    });
  }

  SOFTFUSE_INLINE static void combine(auto team, const TokenTiles& tiles, TokenExtras& total) {
    if (!tiles.gemm.sums_moments) return;
    const auto moment_at_top = [top = tiles.top](double moment, double sum, float reference) {
      return expf(reference - top) * (moment + sum * (static_cast<double>(reference) - top));
    };
    double moment = 0;
    tiles.for_each(team, [&](int, int64_t place) {
      const TileSum sum = tiles.gemm.sums[place];
      moment += moment_at_top(tiles.gemm.extras[place].moment, sum.others,
                              reference_for(tiles.token.estimate, sum.top));
    });
    total.moment =
        moment_at_top(total.moment, tiles.token.others, tiles.token.top) + sum_over(team, moment);
  }

  SOFTFUSE_INLINE static void finish(const FinishedToken& token, const TokenExtras* extras,
                                     TokenResults& results) {
    if (!token.problem.wants_entropy) return;
    // A masked target adds nothing, where multiplying would be NaN.
    const double gap = max(token.target_gap(), -1e3);
    results.entropy = token.log_sum() - (extras->moment + gap * exp(gap)) / token.sum();
  }

  // The entropy's derivative is -softmax x (log softmax + entropy).
  SOFTFUSE_INLINE static void differentiate(const FinishedToken& token, const TokenUpstream& of,
                                            TermGradients& sum) {
    if (of.entropy == 0) return;
    const double entropy = token.saved.entropy[token.position];
    sum.of_softmax -= of.entropy * (entropy - token.log_sum());
    sum.of_gap = -of.entropy;
    sum.bound += fabs(of.entropy) * (entropy + 1);
  }
};

// The divergence from a teacher. aux_kernels/divergence.h sums it, once both lses are known.
struct Divergence : Term {
  SOFTFUSE_INLINE static void finish(const FinishedToken& token, const TokenExtras* /*extras*/,
                                     TokenResults& results) {
    results.loss += token.comparison().divergence * token.totals.loss_factor;
  }

  SOFTFUSE_INLINE static void differentiate(const FinishedToken& token, const TokenUpstream& of,
                                            TermGradients& sum) {
    if (of.loss == 0) return;
    sum.divergence = of.loss * token.totals.loss_factor;
    // A token whose divergence is not finite must not set the unit for the others.
    const float bound = token.problem.divergence.gradient_bound(token.comparison().mean);
    if (bound < kInfinity) sum.bound += fabs(sum.divergence) * bound;
  }
};

// Those that sum something in an epilogue.
SOFTFUSE_INLINE void for_each_summing_term(auto use) {
  use(Smoothing{}), use(Argmax{}), use(Entropy{});
}

SOFTFUSE_INLINE void for_each_term(const Problem& problem, auto use) {
  if (problem.has_teacher()) {
    use(Divergence{});
  } else {
    use(Likelihood{}), use(LogSumExp{}), use(OtherIds{}), use(Smoothing{}), use(Argmax{});
  }
  use(Entropy{});
}

}  // namespace softfuse::vocab
