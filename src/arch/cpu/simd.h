// Vectors of floats, as wide as the instruction set that this file is being compiled for.
#pragma once

#include "base/element.h"
#include "base/tanh.h"

// Each instruction set has a namespace, so that the linker never takes one's code for another's.
namespace softfuse::cpu {
inline namespace SOFTFUSE_ISA {

#if defined(__AVX512F__)
inline constexpr int kLanes = 16;
#elif defined(__AVX2__)
inline constexpr int kLanes = 8;
#else
inline constexpr int kLanes = 4;
#endif

using Floats [[gnu::vector_size(kLanes * sizeof(float)), gnu::may_alias]] = float;
using Ints [[gnu::vector_size(kLanes * sizeof(int32_t))]] = int32_t;
using Bits [[gnu::vector_size(kLanes * sizeof(uint32_t))]] = uint32_t;

SOFTFUSE_INLINE Floats splat(float value) { return value - Floats{}; }
SOFTFUSE_INLINE Floats max_lanes(Floats a, Floats b) { return a > b ? a : b; }
SOFTFUSE_INLINE Floats abs(Floats x) { return bits_as<Floats>(bits_as<Ints>(x) & INT32_MAX); }

// From any address.
SOFTFUSE_INLINE Floats load(const float* values) {
  Floats vector;
  memcpy(&vector, values, sizeof(vector));
  return vector;
}

SOFTFUSE_INLINE void store(float* values, Floats vector) {
  memcpy(values, &vector, sizeof(vector));
}

// For x <= 88, to about two ulps. What would be subnormal is 0, and NaN stays NaN.
SOFTFUSE_INLINE Floats exp(Floats x) {
  // Adding this leaves the nearest integer in the low bits, with an exponent's bias.
  constexpr float kRounder = 0x1.8p23F + 127;
  // The first part is short enough for its multiples to be exact.
  constexpr float kLn2High = 0x1.62E4p-1F;
  constexpr float kLn2Low = 0x1.7F7D1Cp-20F;
  const Floats rounded = x * kLog2E + kRounder;
  const Floats twos = rounded - kRounder;
  const Floats rest = x - twos * kLn2High - twos * kLn2Low;
  // Of least relative error, 9e-8, among those that give 1 for 0.
  Floats series = splat(0.00829030667F);
  for (const float term : {0.0418979749F, 0.166676372F, 0.499991506F, 0.999999702F, 1.0F}) {
    series = series * rest + term;
  }
  const auto power = bits_as<Floats>(bits_as<Bits>(rounded) << 23);
  return x < -87.0F ? Floats{} : series * power;
}

// For normal x > 0, by the series of 2 atanh((m - 1) / (m + 1)) for a mantissa m near 1. 0 gives a
// finite number, and NaN stays NaN.
SOFTFUSE_INLINE Floats log(Floats x) {
  const Ints twos = (bits_as<Ints>(x) - bits_as<int32_t>(0.70710678F)) >> 23;
  const auto mantissa = bits_as<Floats>(bits_as<Ints>(x) - twos * (1 << 23));
  const Floats ratio = (mantissa - 1) / (mantissa + 1);
  Floats series = splat(2.0F / 9);
  for (const float term : {2.0F / 7, 2.0F / 5, 2.0F / 3, 2.0F})
    series = series * ratio * ratio + term;
  return __builtin_convertvector(twos, Floats) * (1 / kLog2E) + series * ratio + 0 * x;
}

SOFTFUSE_INLINE Floats tanh(Floats x) { return tanh_from_decay(x, exp(-2.0F * abs(x))); }

}  // namespace SOFTFUSE_ISA
}  // namespace softfuse::cpu
