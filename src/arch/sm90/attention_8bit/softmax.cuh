// The softmax of a warp's rows, for a P of 8 bits.
//
// FP8 has little range, so each block's P is measured against that block's own maximum, and a small
// probability never vanishes beside a large one in another block. The block's weight, which is a
// float, then takes its P V into the running sums. Exponents are in units of ln 2.
#pragma once

#include "arch/cuda/tile/fragment.cuh"
#include "arch/sm90/attention_8bit/numbers.cuh"
#include "ops/attention/softmax.h"

namespace softfuse::sm90::eight_bit {

using RowValues = float[tile::kThreadRows];

inline constexpr float kTopLog2 = 8;  // Of a block's largest P

template <int kKeys>
struct Probs {
  static constexpr int kWords = kKeys / 8;

  // Which of the scores' elements stands in this byte.
  static SOFTFUSE_DEVICE constexpr int element(int word, int byte) {
    return word / 2 * 8 + word % 2 * 2 + byte / 2 * 4 + byte % 2;
  }

  // `keeps(row, column)`
  SOFTFUSE_DEVICE void keep(auto keeps) {
#pragma unroll
    for (int i = 0; i < 4 * kWords; ++i) {
      const int own = element(i / 4, i % 4);
      if (!keeps(element_row(own), element_column(own))) words[i / 4] &= ~(0xFFU << i % 4 * 8);
    }
  }

  uint32_t words[kWords];  // The A operand of P V
  RowValues top;           // The largest P stands for 2^top.
  RowValues total;         // This thread's share
};

// Turns one block's scores into P. With `kAreIntegers`, they count from `kIntegerOrigin`.
template <int kKeys, bool kAreIntegers>
class BlockSoftmax {
 public:
  using Scores = tile::Accumulator<kKeys>;

  // A score's exponent is it times its row's scale, which is positive. Returns whether the
  // exponential's multiply-add can subtract the maxima.
  SOFTFUSE_DEVICE bool measure(const Scores& scores, const RowValues& scales, Probs<kKeys>& probs) {
    find_maxima(scores, largest_);
    bool can_fold = true;
    for (int row = 0; row < tile::kThreadRows; ++row) {
      const bool is_empty = largest_[row] == -kInfinity;
      largest_[row] = is_empty ? kOrigin : largest_[row];
      scale_[row] = is_empty ? 1 : scales[row];
      offset_[row] = fmaf(-largest_[row], scale_[row], kTopLog2);
      // From the offset as it was rounded.
      const float shift = kAreIntegers ? fmaf(kOrigin, scale_[row], offset_[row]) : offset_[row];
      probs.top[row] = (is_empty ? -kInfinity : kTopLog2) - shift;
      can_fold &= is_empty | (fabsf(offset_[row]) <= kLargestOffset);
    }
    return can_fold;
  }

  SOFTFUSE_DEVICE void subtract_maxima(Scores& scores, Probs<kKeys>& probs) {
    scores.update([&](float score, int row, int) { return score - largest_[row]; });
    for (int row = 0; row < tile::kThreadRows; ++row) {
      offset_[row] = kTopLog2;
      if (probs.top[row] != -kInfinity) probs.top[row] = (largest_[row] - kOrigin) * scale_[row];
    }
  }

  // `zeros` are those of `Turns::take`. It calls `halfway(the sum so far)`.
  SOFTFUSE_DEVICE void exponentiate(const Scores& scores, float2 zeros, Probs<kKeys>& probs,
                                    auto halfway) const {
    const RowValues offsets = {offset_[0] + zeros.x, offset_[1] + zeros.y};
#pragma unroll
    for (int word = 0; word < probs.kWords; ++word) {
      if (word == probs.kWords / 2) halfway(probs.total[0] + probs.total[1]);
      const int row = word % 2;
      const auto prob = [&](int byte) {
        return ptx::exp2(fmaf(scores.values[probs.element(word, byte)], scale_[row], offsets[row]));
      };
      const float p[] = {prob(0), prob(1), prob(2), prob(3)};
      const float total = (p[0] + p[1]) + (p[2] + p[3]);
      probs.total[row] = word < 2 ? total : probs.total[row] + total;
      probs.words[word] = narrow<Float8E4M3>(p[0], p[1], p[2], p[3]);
    }
  }

 private:
  static constexpr float kOrigin = kAreIntegers ? kIntegerOrigin : 0;
  // Up to here the offset's rounding cannot take the largest P past FP8's range.
  static constexpr float kLargestOffset = 0x1p22F;

  static SOFTFUSE_DEVICE void find_maxima(const Scores& scores, RowValues& largest) {
    // Positive floats have the order of their bits, and one instruction compares three integers.
    const auto larger = [](float a, float b, float c) {
      return kAreIntegers
                 ? bits_as<float>(__vimax3_s32(bits_as<int>(a), bits_as<int>(b), bits_as<int>(c)))
                 : fmaxf(a, fmaxf(b, c));
    };
    float tops[4];
#pragma unroll
    for (int i = 0; i < scores.kCount; i += 2) {
      float& top = tops[i / 2 % 4];
      top = larger(i < 8 ? scores.values[i] : top, scores.values[i], scores.values[i + 1]);
    }
    for (int row = 0; row < tile::kThreadRows; ++row) {
      largest[row] = tile::reduce_row(fmaxf(tops[row], tops[row + 2]),
                                      [](float a, float b) { return fmaxf(a, b); });
    }
  }

  RowValues largest_;
  RowValues scale_;
  RowValues offset_;
};

class RunningSoftmax {
 public:
  // Whether the reference has to move for this block.
  SOFTFUSE_DEVICE bool lags(const auto& probs) const {
    constexpr float kSlack = 16;
    return (probs.top[0] > reference_[0] + kSlack) | (probs.top[1] > reference_[1] + kSlack);
  }

  SOFTFUSE_DEVICE void follow(const auto& probs, auto& sums) {
    RowValues factors;
    for (int row = 0; row < tile::kThreadRows; ++row) {
      const float top = fmaxf(probs.top[row], reference_[row]);
      factors[row] = ptx::exp2(reference_[row] - top);
      reference_[row] = top;
      sum_[row] *= factors[row];
    }
    sums.update([&](float sum, int row, int) { return sum * factors[row]; });
  }

  // Then counts the block's row, and returns its weight.
  SOFTFUSE_DEVICE float weigh(const auto& probs, int row) {
    const float weight = ptx::exp2((probs.top[row] - reference_[row]) - kTopLog2);
    sum_[row] = fmaf(probs.total[row], weight, sum_[row]);
    return weight;
  }

  // By the whole warp. `offset` was left out of each of the row's scores.
  SOFTFUSE_DEVICE SoftmaxState state(int row, float offset) const {
    const float sum = tile::reduce_row(sum_[row], [](float a, float b) { return a + b; });
    return {sum == 0 ? -kInfinity : fmaf(reference_[row], 1 / kLog2E, offset), sum};
  }

 private:
  RowValues reference_ = {-FLT_MAX, -FLT_MAX};
  RowValues sum_ = {};  // This thread's share
};

}  // namespace softfuse::sm90::eight_bit
