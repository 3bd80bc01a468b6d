// What the kernels of a pass leave for each other: partial sums, and a few decisions.
#pragma once

#include "base/team.h"

namespace softfuse::vocab {

// Sums over all tokens or vocabulary ids are made in runs, called segments: this many at most.
inline constexpr int kMaxSegments = 1024;
// And sums down the columns of a matrix in this many.
inline constexpr int kColumnSumSplits = 64;

struct SegmentSum {
  int tokens = 0;
  double target_weights = 0;
  double class_weights = 0;
  double loss = 0;
  float gradient_bound = 0;
  int unkeepable_tokens = 0;
  double gap_margin = 0;
};

struct Segments {
  SOFTFUSE_INLINE Range share_of(int total, int64_t index) const {
    const int64_t share = ceil_div(total, count);
    return {static_cast<int>(min<int64_t>(index * share, total)),
            static_cast<int>(min<int64_t>((index + 1) * share, total))};
  }

  // Over the first `end` segments.
  template <class T>
  SOFTFUSE_INLINE T sum(auto team, T SegmentSum::*part, int end) const {
    T total = 0;
    for_each_in(team, {0, end}, [&](int index) { total += sums[index].*part; });
    return sum_over(team, total);
  }

  SegmentSum* sums;
  int count;
};

struct Control {
  uint32_t work_counters[2] = {};
  int logits_are_kept = 0;
  int kept_form_serves = 0;  // Every token's gradient follows from what was kept
  int tokens_to_redo = 0;    // In kept chunks: none or all
  int rows_to_add = 0;       // To the running sums: all, or none for a block without tokens
  float unit = 1;            // A power of two that the logits' gradients are divided by
  float scaled_unit = 1;     // That times the logit scale
  float early_factor = 1;    // For what the forward pass has differentiated
};

}  // namespace softfuse::vocab
