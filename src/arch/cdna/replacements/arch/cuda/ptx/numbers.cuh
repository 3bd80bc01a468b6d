// Conversions between number formats, and the approximate functions.
#pragma once

#include "arch/cuda/ptx/warp.cuh"
#include "base/tanh.h"

namespace softfuse::ptx {

template <class Element>
SOFTFUSE_DEVICE uint32_t pack(float low, float high) {
  return amdgcn::narrow<Element>(low, high);
}

template <class Element>
SOFTFUSE_DEVICE float unpack(uint32_t pair, int half) {
  if constexpr (std::is_same_v<Element, BFloat16>) {
    return bits_as<float>(half == 0 ? pair << 16 : pair & 0xFFFF0000);
  } else {
    return amdgcn::widen_float16(pair >> 16 * half);
  }
}

SOFTFUSE_DEVICE uint32_t pack_fp8(bool is_e4m3, float low, float high) {
  return is_e4m3 ? Float8E4M3(low).bits | Float8E4M3(high).bits << 16
                 : Float8E5M2(low).bits | Float8E5M2(high).bits << 16;
}

using amdgcn::exp2;

SOFTFUSE_DEVICE float tanh(float x) { return tanh_from_decay(x, exp2(-2 * kLog2E * fabsf(x))); }

}  // namespace softfuse::ptx
