// The two FP8 formats. Narrowing rounds to nearest even, saturates, and keeps NaN.
#pragma once

#include "base/portable.h"

namespace softfuse {

template <int kExponentBits>
struct Float8 {
  static constexpr int kMantissaBits = 7 - kExponentBits;
  static constexpr int kBias = (1 << (kExponentBits - 1)) - 1;
  static constexpr uint32_t kLargestCode = kExponentBits == 4 ? 0x7E : 0x7B;

  Float8() = default;

  SOFTFUSE_INLINE explicit Float8(float value) {
#if __CUDA_ARCH__ >= 890
    uint16_t pair;
    if constexpr (kExponentBits == 4) {
      asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %1;" : "=h"(pair) : "f"(value));
    } else {
      asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %1;" : "=h"(pair) : "f"(value));
    }
    bits = static_cast<uint8_t>(pair);
#else
    const uint32_t magnitude = bits_as<uint32_t>(value) & 0x7FFFFFFF;
    const uint32_t half_step = (1U << (kDropped - 1)) - 1 + ((magnitude >> kDropped) & 1);
    const uint32_t normal = (magnitude - kRebias + half_step) >> kDropped;
    // The last bit of this number is worth the subnormal step, so adding it does the rounding.
    const float rounder = kSubnormalStep * 0x1p23F;
    const uint32_t subnormal = bits_as<uint32_t>(bits_as<float>(magnitude) + rounder) & 0xFF;
    const uint32_t finite = magnitude < kRebias + (1 << 23) ? subnormal : min(normal, kLargestCode);
    const uint32_t sign = (bits_as<uint32_t>(value) >> 24) & 0x80;
    bits = static_cast<uint8_t>(sign | (magnitude > 0x7F800000 ? 0x7F : finite));
#endif
  }

  SOFTFUSE_INLINE explicit operator float() const {
    const uint32_t magnitude = bits & 0x7FU;
    const uint32_t special = kExponentBits == 5 && magnitude == 0x7C ? 0x7F800000 : 0x7FC00000;
    const uint32_t normal = magnitude > kLargestCode ? special : (magnitude << kDropped) + kRebias;
    const auto subnormal =
        bits_as<uint32_t>(static_cast<float>(static_cast<int>(magnitude)) * kSubnormalStep);
    return bits_as<float>(((bits & 0x80U) << 24) |
                          (magnitude >> kMantissaBits == 0 ? subnormal : normal));
  }

  uint8_t bits;

 private:
  static constexpr int kDropped = 23 - kMantissaBits;
  static constexpr uint32_t kRebias = (127 - kBias) << 23;
  static constexpr float kSubnormalStep = 1.0F / (1 << (kBias - 1 + kMantissaBits));
};

using Float8E4M3 = Float8<4>;
using Float8E5M2 = Float8<5>;

}  // namespace softfuse
