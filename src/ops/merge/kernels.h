// A checked merge, and its two passes as auxiliary kernels (base/team.h) for each row.
#pragma once

#include "base/rows.h"
#include "ops/attention/results.h"

namespace softfuse {

struct MergeProblem {
  struct Place {
    SOFTFUSE_INLINE Row out(const AttentionResults& of) const {
      return row_of(of.out, dim, sequence, token, head);
    }
    SOFTFUSE_INLINE float lse(const AttentionResults& of) const {
      return of.lse.load<float>(sequence, head, token);
    }
    SOFTFUSE_INLINE void set_lse(const AttentionResults& of, float value) const {
      of.lse.element<float>(sequence, head, token) = value;
    }

    int sequence, token, head, dim;
  };

  int64_t items() const { return int64_t{sequences} * tokens * heads; }

  SOFTFUSE_INLINE Place place_of(int64_t row) const {
    return {static_cast<int>(row / heads / tokens), static_cast<int>(row / heads % tokens),
            static_cast<int>(row % heads), dim};
  }

  SOFTFUSE_INLINE CombinedSoftmax total_at(Place place) const {
    return combine(SoftmaxState::of_term(place.lse(a)), SoftmaxState::of_term(place.lse(b)));
  }

  SOFTFUSE_INLINE void run(auto team, int64_t row) const {
    const Place place = place_of(row);
    const CombinedSoftmax total = total_at(place);
    if (combined.lse && team.lane() == 0) place.set_lse(combined, total.state.lse());
    const Row rows[] = {place.out(a), place.out(b), place.out(combined)};
    for_each_in<kVecWidth>(team, {0, dim}, [&](int column) {
      const Vec8 sides[] = {rows[0].load(column), rows[1].load(column)};
      // A side whose factor is 0 may hold anything.
      Vec8 sum{};
      if (total.factor_a != 0) sum.add(sides[0], total.factor_a);
      if (total.factor_b != 0) sum.add(sides[1], total.factor_b);
      rows[2].store(column, sum);
    });
  }

  AttentionResults a;
  AttentionResults b;
  AttentionResults combined;
  int sequences = 0;
  int tokens = 0;
  int heads = 0;
  int dim = 0;
};

// `combined` has the upstream gradients.
struct MergeBackward : MergeProblem {
  SOFTFUSE_INLINE void run(auto team, int64_t row) const {
    const Place place = place_of(row);
    const CombinedSoftmax total = total_at(place);
    float dot = 0;
    for_each_in<kVecWidth>(team, {0, dim}, [&](int column) {
      const Vec8 upstream = place.out(combined).load(column);
      Vec8 difference = place.out(a).load(column);
      difference.add(place.out(b).load(column), -1);
      for (int i = 0; i < kVecWidth; ++i) dot += upstream.values[i] * difference.values[i];
      Vec8 share_a = upstream;
      Vec8 share_b = upstream;
      share_a.scale(total.factor_a);
      share_b.scale(total.factor_b);
      place.out(of_a).store(column, share_a);
      place.out(of_b).store(column, share_b);
    });
    dot = sum_over(team, dot);
    if (team.lane() != 0) return;

    const float both = total.factor_a * total.factor_b;
    const float shift = both == 0 ? 0 : both * dot;
    const float of_lse = combined.lse ? place.lse(combined) : 0;
    place.set_lse(of_a, total.factor_a * of_lse + shift);
    place.set_lse(of_b, total.factor_b * of_lse - shift);
  }

  AttentionResults of_a;
  AttentionResults of_b;
};

}  // namespace softfuse
