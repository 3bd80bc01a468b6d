// The formula of a logit, from a dot product. Every back end calls it.
#pragma once

#include "base/portable.h"

namespace softfuse::vocab {

struct LogitRule {
  // A tile holds values that are floats or vectors of floats, and provides:
  //   update(f)                value = f(value, row, column) for each value
  //   cap(scale, limit)        value = limit * tanh(value * scale)
  //   bias(column)
  SOFTFUSE_INLINE void apply(auto& tile) const {
    if (has_bias) tile.update([&](auto dot, int, int column) { return dot + tile.bias(column); });
    if (softcap > 0) {
      tile.cap(scale_over_softcap, softcap);
    } else if (scale != 1) {
      tile.update([&](auto x, int, int) { return x * scale; });
    }
  }

  // The softcap's derivative, or 1 without one. It is 0 for a masked logit.
  template <class Value>
  SOFTFUSE_INLINE Value slope(Value logit) const {
    const Value tanh = logit * inverse_softcap;
    const Value slope = 1.0F - tanh * tanh;
    return slope > 0 ? slope : Value{};
  }

  bool has_bias = false;
  float scale = 1;
  float softcap = 0;  // 0 for none
  float scale_over_softcap = 0;
  float inverse_softcap = 0;
};

// The exponential of anything less is 0.
inline constexpr float kMinExponent = -200;

// Or the value itself, if it is one.
SOFTFUSE_INLINE float power_of_two_below(float value) {
  constexpr uint32_t kExponentBits = 0x7F800000;
  return bits_as<float>(bits_as<uint32_t>(value) & kExponentBits);
}

// A token's exponentials are taken against an estimate of its target's logit, which is known before
// the GEMM. They can then be kept for the backward pass as they are, with one factor for a row.
// This fails where they would be too large, or where the estimate may be off by much.
SOFTFUSE_INLINE bool estimate_serves(float estimate, float largest_logit) {
  return fabsf(estimate) < 4096 && largest_logit - estimate < 40;
}

SOFTFUSE_INLINE float reference_for(float estimate, float largest_logit) {
  return estimate_serves(estimate, largest_logit) ? estimate : fmaxf(largest_logit, -FLT_MAX);
}

}  // namespace softfuse::vocab
