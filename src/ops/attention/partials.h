// Rows that have seen only some of their keys, and how they are combined and finished.
#pragma once

#include "ops/attention/problem.h"
#include "ops/attention/results.h"

namespace softfuse {

// Everything stays float32. A reference and a sum are kept apart, since one lse loses huge scores.
struct Partials {
  static constexpr int kQuadColumns = 4;
  static constexpr int kSplitsAtOnce = 16;  // That the combine loads
  using Quad = Vec<float, kQuadColumns>;

  SOFTFUSE_INLINE float* accum_row(int row) const { return accum + int64_t{row} * columns; }

  // Those who share a row's columns keep a state each, so that none has to wait for another.
  SOFTFUSE_INLINE SoftmaxState& state(int row, int part) const {
    return states[int64_t{part} * rows + row];
  }

  SoftmaxState* states = nullptr;
  float* accum = nullptr;
  int columns = 0;  // Whole quads
  int rows = 0;
};

// A query whose keys were split. Its rows lie as [split, head].
struct alignas(16) SplitQuery {
  int sequence;
  int token;
  int first_row;
  int splits;
};

// Four columns of such a query's row. Everything waits for the combine kernel, so what does not
// depend on the splits is done ahead, in the constructor.
class SplitRow {
 public:
  SOFTFUSE_INLINE SplitRow(const AttentionProblem& problem, const AttentionResults& results,
                           const Partials& partials, SplitQuery query, int head, int first_column)
      : states_(partials.states + query.first_row + head),
        accum_(partials.accum_row(query.first_row + head) + first_column),
        state_pitch_(problem.heads),
        accum_pitch_(state_pitch_ * partials.columns),
        splits_(query.splits),
        columns_(problem.dim_v - first_column),
        sink_(problem.sink(Sequence::Kind::kValid, head)),
        out_factor_(problem.out_factor(head / problem.group())),
        out_{results.out.at(query.sequence, query.token, head, first_column),
             {results.out.stride_bytes[3]},
             results.out.dtype},
        lse_(first_column == 0 ? place_in(results.lse, query, head) : nullptr),
        lse_residual_(first_column == 0 ? place_in(results.lse_residual, query, head) : nullptr) {}

  // In a fixed order.
  SOFTFUSE_INLINE void combine_splits() {
    SOFTFUSE_DO_NOT_UNROLL
    for (int first = 0; first < splits_;) {
      first += splits_ - first > kShortRun ? combine_run<kLongRun>(first)
                                           : combine_run<kShortRun>(first);
    }
  }

  SOFTFUSE_INLINE void store() const {
    const CombinedSoftmax total = combine(state_, SoftmaxState::of_term(sink_));
    with_stored_type(out_.dtype, [&](auto type) {
      using Element = decltype(type);
      SOFTFUSE_UNROLL
      for (int i = 0; i < Partials::kQuadColumns; ++i) {
        const auto value = static_cast<Element>(sum_.values[i] * (total.factor_a * out_factor_));
        if (i < columns_) out_.element<Element>(i) = value;
      }
    });
    if (lse_ != nullptr) *lse_ = total.state.lse();
    if (lse_residual_ != nullptr) *lse_residual_ = total.state.lse_residual();
  }

 private:
  using Quad = Partials::Quad;
  // The splits of a run are loaded at once.
  static constexpr int kShortRun = 4;
  static constexpr int kLongRun = Partials::kSplitsAtOnce;

  SOFTFUSE_INLINE static float* place_in(const View<3>& values, SplitQuery query, int head) {
    return values ? &values.element<float>(query.sequence, head, query.token) : nullptr;
  }

  template <int kRun>
  SOFTFUSE_INLINE int combine_run(int first) {
    SoftmaxState states[kRun];
    Quad quads[kRun];
    SOFTFUSE_UNROLL
    for (int i = 0; i < kRun; ++i) {
      const int split = min(first + i, splits_ - 1);
      states[i] = states_[split * state_pitch_];
      quads[i] = *reinterpret_cast<const Quad*>(accum_ + split * accum_pitch_);
    }
    float top = state_.reference;
    for (const SoftmaxState& split : states) top = fmaxf(top, split.reference);

    const float rescale = state_.factor_at(top);
    state_ = {top, state_.sum * rescale};
    for (float& value : sum_.values) value *= rescale;
    SOFTFUSE_UNROLL
    for (int i = 0; i < kRun; ++i) {
      const float factor = first + i < splits_ ? states[i].factor_at(top) : 0;
      state_.sum += factor * states[i].sum;
      for (int c = 0; c < Partials::kQuadColumns; ++c)
        sum_.values[c] += factor * quads[i].values[c];
    }
    return kRun;
  }

  const SoftmaxState* states_;
  const float* accum_;
  int64_t state_pitch_;
  int64_t accum_pitch_;
  int splits_;
  int columns_;
  float sink_;
  float out_factor_;
  View<1> out_;
  float* lse_;
  float* lse_residual_;
  SoftmaxState state_;
  Quad sum_{};
};

}  // namespace softfuse
