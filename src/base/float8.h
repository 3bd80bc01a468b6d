// The FP8 formats. Narrowing rounds to nearest even, saturates, and keeps NaN.
#pragma once

#include "base/portable.h"

namespace softfuse {

// An fnuz format has a bias that is larger by one, and its only NaN stands in the place of -0.
template <int kExponentBits, bool kIsFnuz = false>
struct Float8 {
  static constexpr int kMantissaBits = 7 - kExponentBits;
  static constexpr int kBias = (1 << (kExponentBits - 1)) - (kIsFnuz ? 0 : 1);
  static constexpr uint32_t kLargestCode = kIsFnuz ? 0x7F : kExponentBits == 4 ? 0x7E : 0x7B;

  Float8() = default;

  SOFTFUSE_INLINE explicit Float8(float value) {
#if __CUDA_ARCH__ >= 890
    if constexpr (!kIsFnuz) {
      uint16_t pair;
      if constexpr (kExponentBits == 4) {
        asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %1;" : "=h"(pair) : "f"(value));
      } else {
        asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %1;" : "=h"(pair) : "f"(value));
      }
      bits = static_cast<uint8_t>(pair);
      return;
    }
#endif
    const uint32_t magnitude = bits_as<uint32_t>(value) & 0x7FFFFFFF;
    const uint32_t half_step = (1U << (kDropped - 1)) - 1 + ((magnitude >> kDropped) & 1);
    const uint32_t normal = (magnitude - kRebias + half_step) >> kDropped;
    // The last bit of this number is worth the subnormal step, so adding it does the rounding.
    const float rounder = kSubnormalStep * 0x1p23F;
    const uint32_t subnormal = bits_as<uint32_t>(bits_as<float>(magnitude) + rounder) & 0xFF;
    const uint32_t finite = magnitude < kRebias + (1 << 23) ? subnormal : min(normal, kLargestCode);
    const uint32_t sign = (bits_as<uint32_t>(value) >> 24) & 0x80;
    const bool is_nan = magnitude > 0x7F800000;
    if constexpr (kIsFnuz) {
      bits = static_cast<uint8_t>(is_nan ? 0x80 : finite == 0 ? 0 : sign | finite);
    } else {
      bits = static_cast<uint8_t>(sign | (is_nan ? 0x7F : finite));
    }
  }

  SOFTFUSE_INLINE explicit operator float() const {
    if (kIsFnuz && bits == 0x80) return kNaN;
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
using Float8E4M3Fnuz = Float8<4, true>;

}  // namespace softfuse
