// Emulates the header of this name under src/, less what only Hopper's kernels use. The approximate
// functions are as exact as the host's.
#pragma once

#include <cfloat>
#include <cmath>
#include <cstdint>

#include "arch/cuda/ptx/warp.cuh"
#include "base/element.h"

namespace softfuse::ptx {

template <class Element>
uint32_t pack(float low, float high) {
  return Element(low).bits | uint32_t{Element(high).bits} << 16;
}

template <class Element>
float unpack(uint32_t pair, int half) {
  return static_cast<float>(bits_as<Element>(static_cast<uint16_t>(pair >> 16 * half)));
}

// cvt.rna: to nearest, and ties away from zero.
inline uint32_t round_to_tf32(float value) {
  return std::isnan(value) ? 0x7FFFE000 : (bits_as<uint32_t>(value) + 0x1000) & 0xFFFFE000;
}

inline uint32_t pack_fp8(bool is_e4m3, float low, float high) {
  return is_e4m3 ? pack<Float8E4M3>(low, high) : pack<Float8E5M2>(low, high);
}

// ex2.approx.ftz
inline float exp2(float x) {
  const float power = std::exp2(x);
  return power < FLT_MIN ? 0 : power;
}

inline float tanh(float x) { return std::tanh(x); }

}  // namespace softfuse::ptx
