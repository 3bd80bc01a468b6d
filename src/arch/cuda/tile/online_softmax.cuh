// The online softmax of a warp's rows over blocks of keys, with conditional rescaling.
//
// Any reference will do for exp(score - reference), as long as nothing overflows and the largest
// term does not underflow. So the maximum of the first block is kept for as long as it works, and
// the row sums, which are needed anyway, tell when it does not. A usual block then needs no maximum
// and no rescaling: 3.5 instructions a score in place of 6.
#pragma once

#include "arch/cuda/tile/fragment.cuh"
#include "ops/attention/softmax.h"

namespace softfuse::tile {

struct KeepsAll {
  SOFTFUSE_DEVICE bool operator()(int /*row*/, int /*column*/) const { return true; }
};

template <class Element>
class OnlineSoftmax {
 public:
  // Scores are multiplied by their row's positive scale on their way into the exponential.
  SOFTFUSE_DEVICE void reset(const float (&scales)[kThreadRows]) {
    is_settled_ = false;
    for (int row = 0; row < kThreadRows; ++row) {
      scale_[row] = scales[row];
      reference_[row] = -kInfinity;
      sum_[row] = 0;
    }
  }

  // Turns scores into P. If the reference has to move, it calls `rescale(factors)` with what each
  // row's earlier probabilities must be multiplied by. The `empty` first columns, which are masked
  // or never to be read, cost next to nothing. So do each thread's first `unwanted_rows`, whose
  // probabilities and state are then of no use. Dropout passes `keeps(row, column)`, whose integer
  // instructions then run between the exponentials.
  template <int kKeys, class Keeps = KeepsAll>
  SOFTFUSE_DEVICE void absorb(Accumulator<kKeys>& scores, Operand<Element, kKeys>& probs,
                              auto rescale, int empty = 0, int unwanted_rows = 0,
                              Keeps keeps = {}) {
    float sums[kThreadRows] = {};
    bool fits = false;
    if (is_settled_) {
      if (unwanted_rows == 0) {
        exponentiate(scores, reference_, probs, sums, empty, keeps);
      } else if (unwanted_rows == 1) {
        exponentiate</*kFirstRow=*/1>(scores, reference_, probs, sums, empty, keeps);
      } else {
        probs = {};
      }
      fits = __all_sync(ptx::kAllLanes, sums[0] + sums[1] <= kLargestSum);
    }
    if (!fits) {
      float subtrahend[kThreadRows];
      move_reference(scores, subtrahend, rescale, empty);
      exponentiate(scores, subtrahend, probs, sums, empty, keeps);
    }
    for (int row = 0; row < kThreadRows; ++row) sum_[row] += sums[row];
  }

  // By the whole warp.
  SOFTFUSE_DEVICE SoftmaxState state(int row) const {
    return {reference_[row] * scale_[row],
            reduce_row(sum_[row], [](float a, float b) { return a + b; })};
  }

 private:
  // Bounds P: to what float16 holds, or so that float32 has room for P V.
  static constexpr float kLargestSum = std::is_same_v<Element, Float16> ? 0x1p15F : 0x1p30F;
  // Past this exponent, rounding it apart from the scores' would show in the result.
  static constexpr float kLargestFoldedLog2 = sizeof(Element) == sizeof(float) ? 32 : 1024;

  template <int kFirstRow = 0, int kKeys>
  SOFTFUSE_DEVICE void exponentiate(const Accumulator<kKeys>& scores,
                                    const float (&subtrahend)[kThreadRows],
                                    Operand<Element, kKeys>& probs, float (&sums)[kThreadRows],
                                    int empty, auto keeps) const {
    const auto exponentiate_pair = [&](int i) {
      if (i % 2 == 1) return;
      const int row = element_row(i);
      if (row < kFirstRow) return probs.set_pair(i, 0, 0);
      const float scale_log2 = scale_[row] * kLog2E;
      const float offset_log2 = -subtrahend[row] * scale_log2;
      const float low = ptx::exp2(fmaf(scores.values[i], scale_log2, offset_log2));
      const float high = ptx::exp2(fmaf(scores.values[i + 1], scale_log2, offset_log2));
      const bool is_first = i / 4 * 4 == scores.kCount * 3 / 4;
      sums[row] = is_first ? low + high : sums[row] + (low + high);
      probs.set_pair(i, keeps(row, element_column(i)) ? low : 0,
                     keeps(row, element_column(i + 1)) ? high : 0);
    };
    scores.for_each_past(empty, exponentiate_pair, [&](int i) {
      if (i % 2 == 0) probs.set_pair(i, 0, 0);
    });
  }

  // Raises the reference to this block's maximum, and says what is left to subtract from `scores`.
  template <int kKeys>
  SOFTFUSE_DEVICE void move_reference(Accumulator<kKeys>& scores, float (&subtrahend)[kThreadRows],
                                      auto rescale, int empty) {
    // Two chains for each row, to hide their latency.
    float tops[4] = {reference_[0], reference_[0], reference_[1], reference_[1]};
    scores.for_each_past(
        empty, [&](int i) { tops[i % 4] = fmaxf(tops[i % 4], scores.values[i]); }, [](int) {});

    float factors[kThreadRows];
    bool can_fold = true;
    for (int row = 0; row < kThreadRows; ++row) {
      const float top = reduce_row(fmaxf(tops[2 * row], tops[2 * row + 1]),
                                   [](float a, float b) { return fmaxf(a, b); });
      const float scale_log2 = scale_[row] * kLog2E;
      subtrahend[row] = top == -kInfinity ? 0 : top;
      factors[row] = ptx::exp2((reference_[row] - subtrahend[row]) * scale_log2);
      reference_[row] = top;
      sum_[row] *= factors[row];
      can_fold &= fabsf(top * scale_log2) <= kLargestFoldedLog2;
    }
    rescale(factors);

    is_settled_ = __all_sync(ptx::kAllLanes, can_fold);
    if (!is_settled_) {
      scores.update([&](float score, int row, int) { return score - subtrahend[row]; });
      subtrahend[0] = subtrahend[1] = 0;
    }
  }

  float scale_[kThreadRows];
  float reference_[kThreadRows];
  float sum_[kThreadRows];  // This thread's share
  bool is_settled_;         // Every row of the warp has a finite reference of moderate size.
};

}  // namespace softfuse::tile
