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
    saved.comparisons[index] = {lse_of(saved.tokens[index]), lse_of(teacher_tokens[index])};
  }

  Saved saved;
  const Token* teacher_tokens;
  Extent tokens;
};

// For each segment of each row, the rows that pad the last tile included. It sums the divergence,
// or writes its gradients, or both.
struct CompareLogits {
  static constexpr int kSegmentColumns = 2048;

  SOFTFUSE_INLINE int segments() const { return ceil_div(student.columns, kSegmentColumns); }

  SOFTFUSE_INLINE void run(auto team, int item) const {
    run(team, item,
        [&](auto kind, int row, Range columns) { return compare<kind()>(team, row, columns); });
  }

  // `compare_segment(kind, row, columns)` returns this lane's sums.
  SOFTFUSE_INLINE void run(auto team, int item, auto compare_segment) const {
    // NOLINTNEXTLINE(clang-analyzer-core.DivideZero): without columns there are no items.
    const int row = item / segments();
    const int segment = item % segments();
    const Range columns =
        block_of({0, round_up(student.columns, kPanelColumns)}, segment, kSegmentColumns);
    const int count = tokens.value();
    if (row < count) {
      return divergence.with_kind([&](auto kind) {
        const DivergenceSums<double> total = compare_segment(kind, row, columns);
        if (sums) store_sums(team, row, segment, total);
      });
    }
    if (!out || row >= round_up(count, kGemmTileSize)) return;
    for_each_in<kVecWidth>(team, columns, [&](int column) { out.store(row, column, {}); });
  }

  template <DivergenceRule::Kind kKind>
  SOFTFUSE_INLINE DivergenceSums<double> compare(auto team, int row, Range columns) const {
    const Comparison token = comparisons[tokens.first + row];
    const RowGradient own = gradient_of(row);
    DivergenceSums<double> total;
    for_each_pair(team, row, columns, [&](int column, const Pair& logits) {
      const auto id = [&](int i) {
        return Probabilities<ScalarMath>(token.student.log_softmax(logits.student.values[i]),
                                         token.teacher.log_softmax(logits.teacher.values[i]));
      };
      if (sums) {
        DivergenceSums<float> sum;
        SOFTFUSE_UNROLL
        for (int i = 0; i < kVecWidth; ++i) divergence.add_terms<kKind>(id(i), sum);
        total.add(sum);
      }
      if (!out) return;
      Vec8 gradients{};
      SOFTFUSE_UNROLL
      for (int i = 0; i < kVecWidth; ++i) {
        if (own.divergence != 0)
          gradients.values[i] = own.divergence * divergence.gradient<kKind>(id(i), token.mean);
      }
      finish_gradients(own, logits.student, gradients);
      out.store(row, column, gradients);
    });
    return total;
  }

  SOFTFUSE_INLINE RowGradient gradient_of(int row) const {
    return row_gradients ? row_gradients[row] : RowGradient{0, 0, 0, 0, 0, 1};
  }

  SOFTFUSE_INLINE void store_sums(auto team, int row, int segment,
                                  DivergenceSums<double> total) const {
    total = total.over(team);
    if (team.lane() != 0) return;
    auto& sum = sums[int64_t{row} * sum_pitch + segment];
    if (adds) total.add(sum);
    sum = total;
  }

  struct Pair {
    StoredVec8<float> student, teacher;
  };

  // Each pair of vectors is loaded while the one before is used.
  SOFTFUSE_INLINE void for_each_pair(auto team, int row, Range columns, auto use) const {
    const auto load = [&](int column) {
      const auto of = [&](const Matrix& matrix) {
        return load_from<StoredVec8<float>>(matrix.data + row * matrix.row_bytes +
                                            column * sizeof(float));
      };
      return Pair{of(student), of(teacher)};
    };
    constexpr int kStep = decltype(team)::kLanes * kVecWidth;
    int column = columns.begin + team.lane() * kVecWidth;
    if (column >= columns.end) return;
    Pair next = load(column);
    SOFTFUSE_DO_NOT_UNROLL
    for (; column < columns.end; column += kStep) {
      const Pair pair = next;
      if (column + kStep < columns.end) next = load(column + kStep);
      use(column, pair);
    }
  }

  template <class Math, class Number>
  SOFTFUSE_INLINE static Number entropy_gradient(const RowGradient& own, Number logit) {
    const Number gap = logit - own.reference;
    return (own.factor + own.gap_factor * Math::at_least(gap, kMinExponent)) * Math::exp(gap);
  }

  // Adds the entropy's, and goes back through the softcap.
  SOFTFUSE_INLINE void finish_gradients(const RowGradient& own, const StoredVec8<float>& logits,
                                        Vec8& gradients) const {
    if (own.gap_factor != 0) {
      for (int i = 0; i < kVecWidth; ++i)
        gradients.values[i] += entropy_gradient<ScalarMath>(own, logits.values[i]);
    }
    if (rule.softcap == 0) return;
    for (int i = 0; i < kVecWidth; ++i) gradients.values[i] *= rule.slope(logits.values[i]);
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
  SOFTFUSE_INLINE void run(auto team, int row) const {
    if (row >= tokens.value()) return;
    DivergenceSums<double> total;
    for_each_in(team, {0, segments},
                [&](int segment) { total.add(sums[int64_t{row} * segments + segment]); });
    total = total.over(team);
    if (team.lane() != 0) return;
    comparisons[tokens.first + row].divergence = static_cast<float>(total.value);
    comparisons[tokens.first + row].mean = total.mean();
  }

  const DivergenceSums<double>* sums;
  int segments;
  Extent tokens;
  Comparison* comparisons;
};

}  // namespace softfuse::vocab
