// Conversions between number formats, and the approximate functions.
#pragma once

#include "arch/cuda/ptx/warp.cuh"
#include "base/element.h"

namespace softfuse::ptx {

// Volatile, or the compiler moves these past a later branch and keeps both floats alive until then.
template <class Element>
SOFTFUSE_DEVICE uint32_t pack(float low, float high) {
  uint32_t pair;
  if constexpr (std::is_same_v<Element, BFloat16>) {
    asm volatile("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm volatile("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

template <class Element>
SOFTFUSE_DEVICE float unpack(uint32_t pair, int half) {
  if constexpr (std::is_same_v<Element, BFloat16>) {
    return bits_as<float>(half == 0 ? pair << 16 : pair & 0xFFFF0000);
  } else {
    return static_cast<float>(bits_as<Float16>(static_cast<uint16_t>(pair >> 16 * half)));
  }
}

SOFTFUSE_DEVICE uint32_t round_to_tf32(float value) {
  uint32_t bits;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));
  return bits;
}

// Each in the low byte of a half. It saturates; the other format is e5m2.
#if __CUDA_ARCH__ < 890
__device__ __noinline__ inline uint32_t pack_fp8(bool is_e4m3, float low, float high) {
  return is_e4m3 ? Float8E4M3(low).bits | Float8E4M3(high).bits << 16
                 : Float8E5M2(low).bits | Float8E5M2(high).bits << 16;
}
#else
SOFTFUSE_DEVICE uint32_t pack_fp8(bool is_e4m3, float low, float high) {
  uint16_t e4m3;
  uint16_t e5m2;
  asm volatile("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(e4m3) : "f"(high), "f"(low));
  asm volatile("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(e5m2) : "f"(high), "f"(low));
  return __byte_perm(e4m3, e5m2, is_e4m3 ? 0x1100 : 0x5544);
}
#endif

// Four FP8 values as two pairs of float16, which holds them all exactly.
template <class Narrow>
SOFTFUSE_DEVICE uint2 widen_fp8(uint32_t word) {
  if constexpr (std::is_same_v<Narrow, Float8E5M2>) {
    return {__byte_perm(word, 0, 0x1404), __byte_perm(word, 0, 0x3424)};
  } else {
    uint2 pairs;
    asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2;\n"
        "cvt.rn.f16x2.e4m3x2 %0, low; cvt.rn.f16x2.e4m3x2 %1, high; }"
        : "=r"(pairs.x), "=r"(pairs.y)
        : "r"(word));
    return pairs;
  }
}

SOFTFUSE_DEVICE float exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

SOFTFUSE_DEVICE float tanh(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

}  // namespace softfuse::ptx
