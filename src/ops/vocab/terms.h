// The terms of the loss and of its statistics. Each states what it sums over a token's logits, and
// what it adds to their gradients. row_reducer.h and the auxiliary kernels call them on every back
// end.
#pragma once

#include "ops/vocab/gemms.h"

namespace softfuse::vocab {

// One token's tiles in a chunk, which are about to be added to it.
struct TokenTiles {
  // Calls `visit(tile, its place)`.
  SOFTFUSE_INLINE void for_each(auto team, auto visit) const {
    for_each_in(team, {0, count}, [&](int tile) { visit(tile, gemm.place_of(tile, row)); });
  }

  const ForwardGemm& gemm;
  const Token& token;
  int row;
  int count;
  float largest = -kInfinity;  // Of their logits
  float top = 0;               // The token's, once they are added
};

struct FinishedToken : Token {
  SOFTFUSE_INLINE FinishedToken(const Problem& call, const Saved& kept, const Token& token)
      : Token(token), problem(call), saved(kept), totals(*kept.totals) {}

  const Problem& problem;
  const Saved& saved;
  const Totals& totals;
};

// Those of an ignored position stay as they are here.
struct TokenResults {
  double loss = 0, log_prob = 0, lse = 0, lse_residual = 0, entropy = 0, largest_logit = 0;
  int argmax = kNone;
};

struct TokenUpstream {
  double loss, log_prob, lse, entropy;
};

// With gap = logit - the token's top, the terms together give a logit the gradient
//   (of_softmax + of_gap x gap) x softmax + against_target x (softmax - 1 at the target)
//   - smoothing x class weight.
struct TermGradients {
  double of_softmax = 0, of_gap = 0, against_target = 0, smoothing = 0;
  double bound = 0;  // On its size
};

// A term defines those of these that it needs, and also:
//   finish(token, extras, results)         adds to the token's loss, and sets its statistics
//   differentiate(token, upstream, sum)    adds to the coefficients of the gradient
struct Term {
  // In a GEMM's epilogue, on a `RowReducer`: while the logits past the vocabulary are still 0, once
  // they are -inf, and once the target's is too.
  SOFTFUSE_INLINE static void sum_padded(auto& /*rows*/) {}
  SOFTFUSE_INLINE static void sum_all(auto& /*rows*/) {}
  SOFTFUSE_INLINE static void sum_others(auto& /*rows*/) {}
  // Adds those sums to the token's. Only the first lane's result counts.
  SOFTFUSE_INLINE static void combine(auto /*team*/, const TokenTiles& /*tiles*/,
                                      TokenExtras& /*total*/) {}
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

// -log softmax, averaged over the vocabulary.
struct Smoothing : Term {
  SOFTFUSE_INLINE static void sum_padded(auto& rows) {
    if (!rows.gemm.columns.class_weight) return;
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

// The entropy and the argmax.
struct Statistics : Term {
  SOFTFUSE_INLINE static void sum_all(auto& rows) {
    if (rows.gemm.columns.vocab_id)
      rows.record(rows.gemm.extras, &TileExtras::argmax, rows.logits.least_ids_at(rows.tops));
  }

  SOFTFUSE_INLINE static void sum_others(auto& rows) {
    if (!rows.gemm.columns.vocab_id) return;
    rows.sum(&TileExtras::moment, [&](auto logit, int row, int) {
      const auto gap = rows.logits.at_least(logit - rows.references[row], kMinExponent);
      return rows.logits.exp(gap) * gap;
    });
  }

  SOFTFUSE_INLINE static void combine(auto team, const TokenTiles& tiles, TokenExtras& total) {
    if (!tiles.gemm.columns.vocab_id) return;
    const auto moment_at_top = [top = tiles.top](double moment, double sum, float reference) {
      return expf(reference - top) * (moment + sum * (static_cast<double>(reference) - top));
    };
    double moment = 0;
    int argmax = INT_MAX;
    tiles.for_each(team, [&](int, int64_t place) {
      const TileExtras& tile = tiles.gemm.extras[place];
      const TileSum sum = tiles.gemm.sums[place];
      moment +=
          moment_at_top(tile.moment, sum.others, reference_for(tiles.token.estimate, sum.top));
      if (sum.top == tiles.largest) argmax = min(argmax, tile.argmax);
    });
    total.moment =
        moment_at_top(total.moment, tiles.token.others, tiles.token.top) + sum_over(team, moment);
    argmax = team.reduce(argmax, [](int a, int b) { return min(a, b); });
    if (tiles.largest > total.largest ||
        (tiles.largest == total.largest && argmax < total.argmax)) {
      total.largest = tiles.largest;
      total.argmax = argmax;
    }
  }

  SOFTFUSE_INLINE static void finish(const FinishedToken& token, const TokenExtras* extras,
                                     TokenResults& results) {
    if (!token.problem.wants_stats) return;
    // A masked target adds nothing, where multiplying would be NaN.
    const double gap = max(token.target_gap(), -1e3);
    results.entropy = token.log_sum() - (extras->moment + gap * exp(gap)) / token.sum();
    results.largest_logit = extras->largest;
    if (extras->argmax != INT_MAX) results.argmax = extras->argmax;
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

SOFTFUSE_INLINE void for_each_term(auto use) {
  use(Likelihood{}), use(LogSumExp{}), use(Smoothing{}), use(Statistics{});
}

}  // namespace softfuse::vocab
