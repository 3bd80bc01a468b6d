// Rows that have seen only some of their keys, and how they are joined and finished.
#pragma once

#include <cstdint>

#include "attention/problem.h"
#include "attention/results.h"
#include "math/portable.h"
#include "math/softmax.h"

namespace softfuse {

// Everything stays float32. A reference and a sum are kept apart, since one lse loses huge scores.
struct Partials {
  static constexpr int kQuadColumns = 4;
  using Quad = Piece<float, kQuadColumns>;

  SOFTFUSE_INLINE float* weighted_row(int row) const { return weighted + int64_t{row} * columns; }

  SoftmaxState* states = nullptr;
  float* weighted = nullptr;
  int columns = 0;  // Whole quads
};

// A query whose keys were split. Its rows lie as [piece, head].
struct alignas(16) SplitQuery {
  int sequence;
  int token;
  int first_row;
  int pieces;
};

// Four columns of such a query's row.
struct SplitRow {
  // In a fixed order.
  SOFTFUSE_INLINE static SplitRow join_pieces(const AttentionProblem& problem,
                                              const Partials& partials, SplitQuery query, int head,
                                              int first_column) {
    using Quad = Partials::Quad;
    // As many as are loaded at once.
    constexpr int kRun = 16;
    SoftmaxState state;
    Quad sum{};
    for (int first = 0; first < query.pieces; first += kRun) {
      SoftmaxState states[kRun];
      Quad quads[kRun] = {};
      float top = state.reference;
      SOFTFUSE_UNROLL
      for (int i = 0; i < kRun; ++i) {
        if (first + i < query.pieces) {
          const int row = query.first_row + (first + i) * problem.heads + head;
          states[i] = partials.states[row];
          quads[i] = *reinterpret_cast<const Quad*>(partials.weighted_row(row) + first_column);
        }
      }
      for (const SoftmaxState& piece : states) top = greater(top, piece.reference);

      const float rescale = state.weight_at(top);
      state = {top, state.sum * rescale};
      for (float& value : sum.values) value *= rescale;
      SOFTFUSE_UNROLL
      for (int i = 0; i < kRun; ++i) {
        const float weight = states[i].weight_at(top);
        state.sum += weight * states[i].sum;
        for (int c = 0; c < Partials::kQuadColumns; ++c)
          sum.values[c] += weight * quads[i].values[c];
      }
    }
    return {state, sum};
  }

  SOFTFUSE_INLINE void store(const AttentionProblem& problem, const AttentionResults& results,
                             SplitQuery query, int head, int first_column) const {
    const JoinedSoftmax total =
        join(state, SoftmaxState::of_term(problem.sink(Sequence::Kind::kValid, head)));
    const float factor = total.factor_a * problem.out_factor(head / problem.group());
    SOFTFUSE_UNROLL
    for (int c = 0; c < Partials::kQuadColumns; ++c) {
      if (first_column + c < problem.dim_v) {
        results.out.store_float(sum.values[c] * factor, query.sequence, query.token, head,
                                first_column + c);
      }
    }
    if (results.lse && first_column == 0) {
      results.lse.element<float>(query.sequence, head, query.token) = total.lse;
    }
  }

  SoftmaxState state;
  Partials::Quad sum;
};

}  // namespace softfuse
