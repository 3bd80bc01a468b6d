// How the backward pass keeps its numbers within the range and the precision of their types.
#pragma once

#include "base/portable.h"

namespace softfuse::backward {

// Float16 has too few exponents for P and dS as they are: with 2^20 keys, both would be subnormal.
// So P is multiplied by this power of two, and dS by that and by `Magnitudes::ds_scale`.
inline constexpr int kFloat16PScaleLog2 = 15;
inline constexpr float kFloat16PScale = 1 << kFloat16PScaleLog2;

// The largest over one sequence and KV head, each as the bits of a float. They start as zeros.
struct alignas(16) Magnitudes {
  // The power of two that brings the largest possible |dP - delta| to at most 1.
  SOFTFUSE_INLINE float ds_scale() const {
    const float bound =
        sqrtf(bits_as<float>(do_squared) * bits_as<float>(v_squared)) + bits_as<float>(delta);
    constexpr uint32_t kExponentBits = 0x7F800000;
    const float inverse = 1 / fminf(fmaxf(bound, 0x1p-60F), 0x1p60F);
    return bits_as<float>(bits_as<uint32_t>(inverse) & kExponentBits);
  }

  uint32_t reference;  // Of `SplitLse`
  // For float16 only. Squares are those of a row's L2 norm.
  uint32_t do_squared;
  uint32_t v_squared;
  uint32_t delta;
};

// P = exp(score - reference - lse). A float32 lse has too few digits to give P back at large
// scores. There the reference is the rounded lse, and `lse` is what rounding took from it.
// Elsewhere the reference is 0.
struct SplitLse {
  // For a float or a vector of them. No score passes its row's lse. If another back end ran the
  // forward pass, one may seem to, by enough to overflow.
  template <class Value>
  SOFTFUSE_INLINE static Value relative(Value score, Value reference) {
    return score > reference ? Value{} : score - reference;
  }

  float reference;
  float lse;
};

// What a back end's tiles expect.
struct Scaling {
  // A row without keys gets probabilities of 0. Most need no residual, so they do not load it.
  SOFTFUSE_INLINE SplitLse split(float lse, auto residual) const {
    if (fabsf(lse) == kInfinity) return {0, kInfinity};
    const bool is_large = fabsf(lse) > largest_whole_lse;
    return {is_large ? lse : 0, fmaf(is_large ? residual() : lse, lse_unit, -p_scale_log2())};
  }

  SOFTFUSE_INLINE float probability(float score, SplitLse row) const {
    return expf((score - row.reference) - (row.lse + p_scale_log2()) / lse_unit);
  }

  SOFTFUSE_INLINE float p_scale_log2() const { return is_for_float16 ? kFloat16PScaleLog2 : 0; }

  float lse_unit = 1;  // What the stored lse has been multiplied by
  float largest_whole_lse = 0;
  bool is_for_float16 = false;
};

}  // namespace softfuse::backward
