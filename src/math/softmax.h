// A row's softmax over some of its keys, as a value that can be joined with another.
#pragma once

#include "math/portable.h"

namespace softfuse {

// Stands for sum * exp(reference). The default is the state of a row without keys.
struct alignas(8) SoftmaxState {
  // One term: a sink, or a finished part with this log-sum-exp.
  SOFTFUSE_INLINE static SoftmaxState of_term(float exponent) { return {exponent, 1}; }

  // What its sum and its weighted values are multiplied by when the reference rises to `top`.
  SOFTFUSE_INLINE float weight_at(float top) const {
    return std::exp(reference - (top == -kInfinity ? 0 : top));
  }

  float reference = -kInfinity;
  float sum = 0;
};

struct JoinedSoftmax {
  // What to multiply each side's weighted values by.
  float factor_a;
  float factor_b;
  float lse;
};

// Two empty sides give factors of 0 and an lse of -inf. NaN on either side gives NaN throughout.
SOFTFUSE_INLINE JoinedSoftmax join(SoftmaxState a, SoftmaxState b) {
  const float top = greater(a.reference, b.reference);
  const float weight_a = a.weight_at(top);
  const float weight_b = b.weight_at(top);
  const float total = a.sum * weight_a + b.sum * weight_b;
  const float inverse = total == 0 ? 0 : 1 / total;
  return {weight_a * inverse, weight_b * inverse, top + std::log(total)};
}

}  // namespace softfuse
