// The forward pass's first auxiliary kernels list the tokens, and estimate their target logits.
#pragma once

#include "base/tanh.h"
#include "ops/vocab/control.h"
#include "ops/vocab/records.h"

namespace softfuse::vocab {

// A token that has a teacher stands here as one whose target is the first id.
struct Target {
  SOFTFUSE_INLINE Target(const Problem& problem, int position) {
    if (problem.has_teacher()) {
      is_ignored = problem.targets && problem.targets[position].element<uint8_t>() == 0;
      return;
    }
    const int64_t id = problem.targets[position].load_index();
    is_ignored = id == problem.ignore_index;
    vocab_id = 0 <= id && id < problem.vocab_size ? static_cast<int>(id) : kNone;
  }

  bool is_ignored;
  int vocab_id = 0;
};

// For each segment.
struct CountTokens {
  SOFTFUSE_INLINE void run(auto team, int segment) const {
    int tokens = 0;
    double target_weights = 0;
    double class_weights = 0;
    for_each_in(team, segments.share_of(problem.positions, segment), [&](int place) {
      const Target target(problem, order ? order[place] : place);
      if (target.is_ignored) return;
      ++tokens;
      if (target.vocab_id != kNone) target_weights += problem.weight_of_class(target.vocab_id);
    });
    if (problem.smoothing > 0) {
      for_each_in(team, segments.share_of(problem.vocab_size, segment),
                  [&](int vocab_id) { class_weights += problem.weight_of_class(vocab_id); });
    }
    const SegmentSum sum{sum_over(team, tokens), sum_over(team, target_weights),
                         sum_over(team, class_weights)};
    if (team.lane() == 0) segments.sums[segment] = sum;
  }

  Problem problem;
  Segments segments;
  const int* order;  // Of the positions, or null for their own
};

// For each segment.
struct ListTokens {
  SOFTFUSE_INLINE void run(auto team, int segment) const {
    if (segment == 0) write_totals(team);
    int listed = segments.sum(team, &SegmentSum::tokens, segment);
    const Range share = segments.share_of(problem.positions, segment);
    for (int done = 0; done < share.size(); done += team.kLanes) {
      const bool exists = done + team.lane() < share.size();
      const int place = share.begin + (exists ? done + team.lane() : 0);
      const int position = order ? order[place] : place;
      const Target target(problem, position);
      const bool is_token = exists && !target.is_ignored;
      const int index = listed + team.rank(is_token);
      listed += sum_over(team, is_token ? 1 : 0);
      if (exists) saved.token_at[position] = is_token ? index : kNone;
      // A target that no GEMM will find leaves its NaN to spread.
      if (is_token)
        saved.tokens[index] = {position, target.vocab_id, target.vocab_id, 0, kNaN, 0, 0};
    }
  }

  SOFTFUSE_INLINE void write_totals(auto team) const {
    const int tokens = segments.sum(team, &SegmentSum::tokens, segments.count);
    const double target_weights = segments.sum(team, &SegmentSum::target_weights, segments.count);
    const double class_weights = segments.sum(team, &SegmentSum::class_weights, segments.count);
    if (team.lane() != 0) return;
    const auto factor = [&](double denominator) {
      if (problem.reduction != Reduction::kMean) return 1.0;
      if (problem.divisor_tensor) return 1 / load_divisor();
      return 1 / (problem.has_divisor ? problem.divisor : denominator);
    };
    Totals& totals = *saved.totals;
    totals.tokens = tokens;
    totals.loss_factor = factor(target_weights);
    totals.z_loss_factor = factor(tokens);
    totals.class_weights = class_weights;
    *control = {.logits_are_kept = serves_backward ? 1 : 0};
  }

  SOFTFUSE_INLINE double load_divisor() const {
    const View<1>& divisor = problem.divisor_tensor;
    if (divisor.dtype == DType::kInt32 || divisor.dtype == DType::kInt64) {
      return static_cast<double>(divisor.load_index());
    }
    return divisor.dtype == DType::kFloat64 ? divisor.load<double>() : divisor.load_float();
  }

  Problem problem;
  Segments segments;
  const int* order;
  Saved saved;
  Control* control;
  bool serves_backward;  // It leaves all that the plan says.
};

// One dot product, as `LogitRule::apply` wants it.
struct OneLogit {
  SOFTFUSE_INLINE static float of(const Problem& problem, float dot, int vocab_id) {
    OneLogit logit{dot, problem.rule.has_bias ? problem.bias.load_float(vocab_id) : 0};
    problem.rule.apply(logit);
    return logit.value;
  }

  // 0 without a vocabulary id.
  SOFTFUSE_INLINE static float at(auto team, const Problem& problem, int position, int vocab_id) {
    if (vocab_id == kNone) return 0;
    return of(problem, dot(team, problem.hidden[position], problem.weight[vocab_id]), vocab_id);
  }

  SOFTFUSE_INLINE void update(auto change) { value = change(value, 0, 0); }
  SOFTFUSE_INLINE float bias(int /*column*/) const { return own_bias; }
  SOFTFUSE_INLINE void cap(float scale, float limit) {
    value = limit * precise_tanh(value * scale);
  }

  float value;
  float own_bias;
};

// For each token.
struct OpenTokens {
  SOFTFUSE_INLINE void run(auto team, int index) const {
    if (index >= saved.totals->tokens) return;
    Token& token = saved.tokens[index];
    const int vocab_id = token.vocab_id;
    const float estimate = OneLogit::at(team, problem, token.position, vocab_id);
    if (team.lane() != 0) return;
    if (vocab_id != kNone && column_of) token.column = column_of[vocab_id];
    token.estimate = estimate;
    token.top = reference_for(estimate, -kInfinity);
    if (extras) extras[index] = {};
  }

  Problem problem;
  Saved saved;
  const int* column_of;  // Null if the vocabulary is in its own order
  TokenExtras* extras;
};

}  // namespace softfuse::vocab
