// A row's softmax over some of its keys, as a value that can be merged with another.
#pragma once

#include "base/portable.h"

namespace softfuse {

// Up to this size, a float32 lse and float32 scores give probabilities of float32's accuracy.
inline constexpr float kModerateScore = 16;

// What two parts' output accumulators are multiplied by.
struct Shares {
  float own;
  float other;
};

// Stands for sum * exp(reference). The default is the state of a row without keys.
struct alignas(8) SoftmaxState {
  // One term: a sink, or a finished part with this log-sum-exp.
  SOFTFUSE_INLINE static SoftmaxState of_term(float exponent) { return {exponent, 1}; }

  // What its sum and its output accumulator are multiplied by when the reference rises to `top`.
  SOFTFUSE_INLINE float factor_at(float top) const {
    return std::exp(reference - (top == -kInfinity ? 0 : top));
  }

  SOFTFUSE_INLINE Shares add(SoftmaxState other) {
    const float top = max(reference, other.reference);
    const Shares shares{factor_at(top), other.factor_at(top)};
    *this = {top, sum * shares.own + other.sum * shares.other};
    return shares;
  }

  SOFTFUSE_INLINE float lse() const { return reference + std::log(sum); }

  // What rounding took from the lse. Beside a huge reference, that is the whole log of the sum.
  SOFTFUSE_INLINE float lse_residual() const {
    return sum == 0 || reference == -kInfinity ? 0 : (reference - lse()) + std::log(sum);
  }

  float reference = -kInfinity;
  float sum = 0;
};

struct CombinedSoftmax {
  // What to multiply each side's output accumulator by.
  float factor_a;
  float factor_b;
  SoftmaxState state;
};

// Two empty sides give factors of 0 and an lse of -inf. NaN on either side gives NaN throughout.
SOFTFUSE_INLINE CombinedSoftmax combine(SoftmaxState a, SoftmaxState b) {
  const Shares shares = a.add(b);
  const float inverse = a.sum == 0 ? 0 : 1 / a.sum;
  return {shares.own * inverse, shares.other * inverse, a};
}

}  // namespace softfuse
