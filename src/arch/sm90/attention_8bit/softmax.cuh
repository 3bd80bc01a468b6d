// The online softmax of a warp's rows, for a P of 8 bits.
//
// FP8 has little range, so each block's P is measured against that block's own maximum, and a small
// probability never vanishes beside a large one in another block. The block's weight, which is a
// float, then takes its P V into the running sums.
#pragma once

#include "arch/cuda/tile/fragment.cuh"
#include "arch/sm90/attention_8bit/numbers.cuh"
#include "arch/sm90/attention_8bit/variants.h"
#include "ops/attention/softmax.h"

namespace softfuse::sm90::eight_bit {

using BlockScores = tile::Accumulator<kBlockKeys>;
using RowValues = float[tile::kThreadRows];

struct Probs {
  uint32_t words[kBlockKeys / 8];
};

// With `kAreIntegers`, scores count from `kIntegerOrigin`. Exponents are in units of ln 2.
template <bool kAreIntegers>
class BlockSoftmax {
 public:
  // Turns scores into P, and rescales `sums` if the reference has to move. A score's exponent is it
  // times its row's scale, which is positive.
  SOFTFUSE_DEVICE void absorb(BlockScores& scores, const RowValues& scales, Probs& probs,
                              auto& sums) {
    measure(scores, scales);
    const bool has_risen = (top_[0] > reference_[0] + kSlack) | (top_[1] > reference_[1] + kSlack);
    if (__any_sync(ptx::kAllLanes, has_risen)) move_reference(sums);
    exponentiate(scores, probs);
  }

  // Of the last block.
  SOFTFUSE_DEVICE float weight(int row) const { return weight_[row]; }

  // By the whole warp. `offset` was left out of each of the row's scores.
  SOFTFUSE_DEVICE SoftmaxState state(int row, float offset) const {
    const float sum = tile::reduce_row(sum_[row], [](float a, float b) { return a + b; });
    return {sum == 0 ? -kInfinity : fmaf(reference_[row], 1 / kLog2E, offset), sum};
  }

 private:
  static constexpr float kOrigin = kAreIntegers ? kIntegerOrigin : 0;
  static constexpr float kTopLog2 = 8;  // Of a block's largest P
  // Up to here the offset's rounding cannot take that past FP8's range.
  static constexpr float kLargestOffset = 0x1p22F;
  static constexpr float kSlack = 16;

  SOFTFUSE_DEVICE void measure(BlockScores& scores, const RowValues& scales) {
    RowValues largest;
    find_maxima(scores, largest);
    bool can_fold = true;
    for (int row = 0; row < tile::kThreadRows; ++row) {
      const bool is_empty = largest[row] == -kInfinity;
      largest[row] = is_empty ? kOrigin : largest[row];
      scale_[row] = is_empty ? 1 : scales[row];
      offset_[row] = fmaf(-largest[row], scale_[row], kTopLog2);
      // From the offset as it was rounded.
      const float shift = kAreIntegers ? fmaf(kOrigin, scale_[row], offset_[row]) : offset_[row];
      top_[row] = (is_empty ? -kInfinity : kTopLog2) - shift;
      can_fold &= is_empty | (fabsf(offset_[row]) <= kLargestOffset);
    }
    if (__all_sync(ptx::kAllLanes, can_fold)) return;
    scores.update([&](float score, int row, int) { return score - largest[row]; });
    for (int row = 0; row < tile::kThreadRows; ++row) {
      offset_[row] = kTopLog2;
      if (top_[row] != -kInfinity) top_[row] = (largest[row] - kOrigin) * scale_[row];
    }
  }

  SOFTFUSE_DEVICE void exponentiate(const BlockScores& scores, Probs& probs) {
    RowValues totals;
#pragma unroll
    for (int word = 0; word < kBlockKeys / 8; ++word) {
      const int row = word % 2;
      const auto prob = [&](int place) {
        const int i = word / 2 * 8 + 2 * row + place / 2 * 4 + place % 2;
        return ptx::exp2(fmaf(scores.values[i], scale_[row], offset_[row]));
      };
      const float p[] = {prob(0), prob(1), prob(2), prob(3)};
      const float total = (p[0] + p[1]) + (p[2] + p[3]);
      totals[row] = word < 2 ? total : totals[row] + total;
      probs.words[word] = narrow<Float8E4M3>(p[0], p[1], p[2], p[3]);
    }
    for (int row = 0; row < tile::kThreadRows; ++row) {
      weight_[row] = ptx::exp2((top_[row] - reference_[row]) - kTopLog2);
      sum_[row] = fmaf(totals[row], weight_[row], sum_[row]);
    }
  }

  static SOFTFUSE_DEVICE void find_maxima(const BlockScores& scores, RowValues& largest) {
    // Positive floats have the order of their bits, and one instruction compares three integers.
    const auto larger = [](float a, float b, float c) {
      return kAreIntegers
                 ? bits_as<float>(__vimax3_s32(bits_as<int>(a), bits_as<int>(b), bits_as<int>(c)))
                 : fmaxf(a, fmaxf(b, c));
    };
    float tops[4] = {-kInfinity, -kInfinity, -kInfinity, -kInfinity};
#pragma unroll
    for (int i = 0; i < scores.kCount; i += 2)
      tops[i / 2 % 4] = larger(tops[i / 2 % 4], scores.values[i], scores.values[i + 1]);
    for (int row = 0; row < tile::kThreadRows; ++row) {
      largest[row] = tile::reduce_row(fmaxf(tops[row], tops[row + 2]),
                                      [](float a, float b) { return fmaxf(a, b); });
    }
  }

  SOFTFUSE_DEVICE void move_reference(auto& sums) {
    RowValues factors;
    for (int row = 0; row < tile::kThreadRows; ++row) {
      const float top = fmaxf(top_[row], reference_[row]);
      factors[row] = ptx::exp2(reference_[row] - top);
      reference_[row] = top;
      sum_[row] *= factors[row];
    }
    sums.update([&](float sum, int row, int) { return sum * factors[row]; });
  }

  RowValues reference_ = {-FLT_MAX, -FLT_MAX};
  RowValues sum_ = {};  // This thread's share
  RowValues weight_;
  // Of the block in hand, whose largest P stands for 2^top.
  RowValues scale_;
  RowValues offset_;
  RowValues top_;
};

}  // namespace softfuse::sm90::eight_bit
