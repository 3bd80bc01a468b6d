// The row reducer of a divergence. It reads the logits that the two heads' GEMMs have stored.
#pragma once

#include "ops/vocab/gemms.h"

namespace softfuse::vocab {

// For each token. It has no target, and no estimate that serves.
struct OpenTokenPairs {
  SOFTFUSE_INLINE void run(int index) const {
    if (index >= saved.totals->tokens) return;
    Token& token = saved.tokens[index];
    token.column = kNone;
    token.estimate = kInfinity;
    token.target_logit = -kInfinity;
    token.top = -FLT_MAX;
    teacher_tokens[index] = token;
    if (extras) extras[index] = {};
  }

  Saved saved;
  Token* teacher_tokens;
  TokenExtras* extras;
};

// For each of some tokens, once all of their tiles are combined.
struct OpenComparisons {
  SOFTFUSE_INLINE void run(int row) const {
    if (row >= tokens.value()) return;
    const int index = tokens.first + row;
    const auto lse_of = [](const Token& token) {
      return Comparison::Lse{token.top, static_cast<float>(log(token.others))};
    };
    saved.comparisons[index] = {lse_of(saved.tokens[index]), lse_of(teacher_tokens[index]), {}};
  }

  Saved saved;
  const Token* teacher_tokens;
  Extent tokens;
};

// For each segment of each row, the rows that pad the last tile included. It sums the divergence,
// or writes its gradients, or both.
struct CompareLogits {
  static constexpr int kSegmentColumns = 1024;

  SOFTFUSE_INLINE int segments() const { return ceil_div(student.columns, kSegmentColumns); }

  SOFTFUSE_INLINE void run(auto team, int64_t item) const {
    const auto row = static_cast<int>(item / segments());
    const auto segment = static_cast<int>(item % segments());
    const Range columns =
        block_of({0, round_up(student.columns, kPanelColumns)}, segment, kSegmentColumns);
    const int count = tokens.value();
    if (row < count) return compare(team, row, segment, columns);
    if (!out || row >= round_up(count, kGemmTileSize)) return;
    for_each_in<kVecWidth>(team, columns, [&](int column) { out.store(row, column, {}); });
  }

  SOFTFUSE_INLINE void compare(auto team, int row, int segment, Range columns) const {
    const Comparison token = comparisons[tokens.first + row];
    const RowGradient own = row_gradients ? row_gradients[row] : RowGradient{0, 0, 0, 0, 0, 1};
    const auto floats_of = [row](const Matrix& matrix) {
      return reinterpret_cast<const StoredVec8<float>*>(matrix.data + row * matrix.row_bytes);
    };
    DivergenceSums<double> total;
    for_each_in<kVecWidth>(team, columns, [&](int column) {
      const auto logits = floats_of(student)[column / kVecWidth];
      const auto teacher_logits = floats_of(teacher)[column / kVecWidth];
      DivergenceSums<float> sum;
      Vec8 gradients{};
      SOFTFUSE_UNROLL
      for (int i = 0; i < kVecWidth; ++i) {
        const Probabilities id(token.student.log_softmax(logits.values[i]),
                               token.teacher.log_softmax(teacher_logits.values[i]));
        if (sums) sum.add(divergence.terms(id));
        if (out) gradients.values[i] = gradient(token, own, id, logits.values[i]);
      }
      total.add(sum);
      if (out) out.store(row, column, gradients);
    });
    if (!sums) return;
    total = {sum_over(team, total.value), sum_over(team, total.of_student)};
    if (team.lane() != 0) return;
    auto& sum = sums[int64_t{row} * sum_pitch + segment];
    if (adds) total.add(sum);
    sum = total;
  }

  SOFTFUSE_INLINE float gradient(const Comparison& token, const RowGradient& own,
                                 const Probabilities& id, float logit) const {
    float sum =
        own.divergence == 0 ? 0 : own.divergence * divergence.gradient(id, token.sums.of_student);
    if (own.gap_factor != 0) {
      const float gap = logit - own.reference;
      sum += (own.factor + own.gap_factor * fmaxf(gap, kMinExponent)) * expf(gap);
    }
    return rule.softcap > 0 ? sum * rule.slope(logit) : sum;
  }

  DivergenceRule divergence;
  LogitRule rule;  // The student's
  const Comparison* comparisons;
  Extent tokens;
  Matrix student;
  Matrix teacher;
  DivergenceSums<double>* sums = nullptr;  // For each segment of each row
  int sum_pitch = 0;
  bool adds = false;
  Matrix out{};
  const RowGradient* row_gradients = nullptr;  // If null, the upstream gradient is 1.
};

// For each of some tokens.
struct SumDivergences {
  SOFTFUSE_INLINE void run(int row) const {
    if (row >= tokens.value()) return;
    DivergenceSums<double> total;
    for (int segment = 0; segment < segments; ++segment)
      total.add(sums[int64_t{row} * segments + segment]);
    comparisons[tokens.first + row].sums = {static_cast<float>(total.value),
                                            static_cast<float>(total.of_student)};
  }

  const DivergenceSums<double>* sums;
  int segments;
  Extent tokens;
  Comparison* comparisons;
};

}  // namespace softfuse::vocab
