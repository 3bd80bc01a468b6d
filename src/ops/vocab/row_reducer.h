// The logit GEMMs' epilogues on every back end: forward into sums, and backward into gradients.
//
// A back end's `Logits` is a few rows of a tile, as floats or vectors of floats. It provides what
// `LogitRule::apply` asks for, and these. Each f takes (logit, row, column).
//
//   kRows, row(i)           how many rows, and each one's index in the GEMM
//   tile_index()            their tile's, along a row
//   recording_row()         the one whose sums this thread writes, or a larger number
//   sum(f), largest()       for each row; least_ids_at(tops) gives its argmax
//   has_tail()              whether it reaches past the vocabulary
//   mask_tail()             makes the logits past the vocabulary -inf
//   take_targets(gemm, c)   the same for each row's column c, whose logit goes to its token
//   store(floats)           writes the logits as they are
//   write(f)                writes f x slope, if the GEMM has an out; write_and_sum sums f too
//   class_weight(column), exp(x), at_least(x, floor)
#pragma once

#include "ops/vocab/terms.h"

namespace softfuse::vocab {

template <class Logits>
struct RowReducer {
  static constexpr int kRows = Logits::kRows;
  template <class T>
  using PerRow = std::array<T, kRows>;

  SOFTFUSE_INLINE void run() {
    const int rows = gemm.shape.rows.value();
    PerRow<int> targets;
    SOFTFUSE_UNROLL
    for (int i = 0; i < kRows; ++i) {
      const bool exists = logits.row(i) < rows;
      estimates[i] = exists ? gemm.tokens[logits.row(i)].estimate : 0;
      targets[i] = exists ? gemm.tokens[logits.row(i)].column : kNone;
    }
    gemm.rule.apply(logits);
    for_each_summing_term([&](auto term) { term.sum_padded(*this); });

    logits.mask_tail();
    tops = logits.largest();
    record(gemm.sums, &TileSum::top, tops);
    for_each_summing_term([&](auto term) { term.sum_all(*this); });

    logits.take_targets(gemm, targets);
    for (int i = 0; i < kRows; ++i) references[i] = reference_for(estimates[i], tops[i]);
    for_each_summing_term([&](auto term) { term.sum_others(*this); });
    const auto exponential = [&](auto logit, int row, int) {
      return logits.exp(logit - references[row]);
    };
    record(gemm.sums, &TileSum::others, logits.write_and_sum(exponential));
  }

  // No estimate serves such tokens, and they have no argmax.
  SOFTFUSE_INLINE void run_without_targets() {
    tops = logits.largest();
    SOFTFUSE_UNROLL
    for (int i = 0; i < kRows; ++i) {
      references[i] = reference_for(kInfinity, tops[i]);
    }
    record(gemm.sums, &TileSum::top, tops);
    for_each_summing_term([&](auto term) { term.sum_others(*this); });
    record(gemm.sums, &TileSum::others, logits.sum([&](auto logit, int row, int) {
      return logits.exp(logit - references[row]);
    }));
  }

  SOFTFUSE_INLINE void sum(float TileExtras::*field, auto term) {
    record(gemm.extras, field, logits.sum(term));
  }

  SOFTFUSE_INLINE void record(auto* records, auto field, const auto& values) const {
    const int own = logits.recording_row();
    if (own < kRows) records[place].*field = own == 0 ? values[0] : values.back();
  }

  const ForwardGemm& gemm;
  Logits& logits;
  PerRow<float> estimates{}, tops{}, references{};
  int64_t place = gemm.place_of(logits.tile_index(), logits.row(logits.recording_row() % kRows));
};

template <class Logits>
SOFTFUSE_INLINE void finish_rows(const ForwardGemm& gemm, Logits& logits) {
  RowReducer<Logits>{gemm, logits}.run();
}

template <class Logits>
SOFTFUSE_INLINE void finish_rows(const StoringGemm& gemm, Logits& logits) {
  gemm.rule.apply(logits);
  logits.mask_tail();
  logits.store(gemm.stored);
  if (gemm.sums) RowReducer<Logits>{gemm, logits}.run_without_targets();
}

// A call pays only for the coefficients that its terms can give.
template <class Logits>
SOFTFUSE_INLINE void finish_rows(const BackwardGemm& gemm, Logits& logits) {
  RowGradient rows[Logits::kRows];
  for (int i = 0; i < Logits::kRows; ++i) {
    rows[i] = gemm.row_gradients[logits.row(i)];
    if (gemm.writes_kept_form()) rows[i] = {rows[i].reference, 1, 0, 0, 0};
  }
  gemm.rule.apply(logits);
  logits.mask_tail();
  if (gemm.has_gap_factors) {
    return logits.write([&](auto logit, int row, int column) {
      const auto gap = logit - rows[row].reference;
      const auto factor =
          rows[row].factor + rows[row].gap_factor * logits.at_least(gap, kMinExponent);
      const auto class_weight =
          gemm.columns.class_weight ? logits.class_weight(column) : decltype(logit){};
      return factor * logits.exp(gap) - rows[row].smoothing * class_weight;
    });
  }
  const auto of_softmax = [&](auto logit, int row, int) {
    return rows[row].factor * logits.exp(logit - rows[row].reference);
  };
  if (!gemm.columns.class_weight) return logits.write(of_softmax);
  logits.write([&](auto logit, int row, int column) {
    return of_softmax(logit, row, column) - rows[row].smoothing * logits.class_weight(column);
  });
}

}  // namespace softfuse::vocab
