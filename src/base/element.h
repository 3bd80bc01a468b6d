// The element types, and their conversions to and from float32.
#pragma once

#include "base/float8.h"
#include "softfuse/tensor.h"

namespace softfuse {

// The host's conversions select instead of branching, so that loops over them are vectorised.
struct BFloat16 {
  BFloat16() = default;

  SOFTFUSE_INLINE explicit BFloat16(float value) {
#ifdef __CUDA_ARCH__
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
#else
    const auto wide = bits_as<uint32_t>(value);
    const uint32_t nearest_even = (wide + 0x7FFF + ((wide >> 16) & 1)) >> 16;
    bits = static_cast<uint16_t>((wide & 0x7FFFFFFF) > 0x7F800000 ? 0x7FFF : nearest_even);
#endif
  }

  SOFTFUSE_INLINE explicit operator float() const { return bits_as<float>(uint32_t{bits} << 16); }

  uint16_t bits;
};

struct Float16 {
  Float16() = default;

  SOFTFUSE_INLINE explicit Float16(float value) {
#ifdef __CUDA_ARCH__
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
#else
    const uint32_t size = bits_as<uint32_t>(value) & 0x7FFFFFFF;
    const uint32_t normal = (size - kRebias + 0xFFF + ((size >> 13) & 1)) >> 13;
    // The last bit of 0.5 is worth 2^-24, the subnormal step, so this sum does the rounding.
    const uint32_t subnormal = bits_as<uint32_t>(bits_as<float>(size) + 0.5F) & 0x7FF;
    const uint32_t finite = size < kSmallestNormal ? subnormal : min(normal, 0x7C00U);
    const uint32_t sign = (bits_as<uint32_t>(value) >> 16) & 0x8000;
    bits = static_cast<uint16_t>(sign | (size > 0x7F800000 ? 0x7FFF : finite));
#endif
  }

  SOFTFUSE_INLINE explicit operator float() const {
#ifdef __CUDA_ARCH__
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
#else
    const uint32_t size = bits & 0x7FFFU;
    const uint32_t normal = (size << 13) + (size >= 0x7C00 ? 2 * kRebias : kRebias);
    const auto subnormal = bits_as<uint32_t>(static_cast<float>(static_cast<int>(size)) * 0x1p-24F);
    return bits_as<float>(((bits & 0x8000U) << 16) | (size < 0x400 ? subnormal : normal));
#endif
  }

  uint16_t bits;

 private:
  static constexpr uint32_t kRebias = (127 - 15) << 23;
  static constexpr uint32_t kSmallestNormal = kRebias + (1 << 23);
};

SOFTFUSE_INLINE constexpr int size_of(DType dtype) {
  switch (dtype) {
    case DType::kInt64:
    case DType::kFloat64:
      return 8;
    case DType::kInt32:
    case DType::kFloat32:
      return 4;
    case DType::kInt16:
    case DType::kFloat16:
    case DType::kBFloat16:
      return 2;
    default:
      return 1;
  }
}

// Calls `use` with a value of the type that q, k and v have: one of the three that is checked for.
SOFTFUSE_INLINE auto with_operand_type(DType dtype, auto use) {
  if (dtype == DType::kBFloat16) return use(BFloat16{});
  if (dtype == DType::kFloat16) return use(Float16{});
  return use(float{});
}

// The same where only the 16-bit ones can come.
auto with_half_type(DType dtype, auto use) {
  return dtype == DType::kBFloat16 ? use(BFloat16{}) : use(Float16{});
}

// The same for slopes, sinks and biases, which may be float64 as well.
SOFTFUSE_INLINE auto with_float_type(DType dtype, auto use) {
  if (dtype == DType::kFloat64) return use(double{});
  return with_operand_type(dtype, use);
}

SOFTFUSE_INLINE constexpr bool is_float8(DType dtype) {
  return dtype == DType::kFloat8E4M3 || dtype == DType::kFloat8E5M2 ||
         dtype == DType::kFloat8E4M3Fnuz;
}

// The same for caches and outputs, which may be FP8 as well.
SOFTFUSE_INLINE auto with_stored_type(DType dtype, auto use) {
  if (dtype == DType::kFloat8E4M3) return use(Float8E4M3{});
  if (dtype == DType::kFloat8E5M2) return use(Float8E5M2{});
  if (dtype == DType::kFloat8E4M3Fnuz) return use(Float8E4M3Fnuz{});
  return with_operand_type(dtype, use);
}

template <class T>
SOFTFUSE_INLINE float load_as_float(const std::byte* address) {
  return static_cast<float>(load_from<T>(address));
}

// A finite float64 stays finite, so that its most negative value does not turn into a mask.
template <>
SOFTFUSE_INLINE float load_as_float<double>(const std::byte* address) {
  constexpr float kLargest = 0x1.FFFFFEp127F;
  const auto value = load_from<double>(address);
  const auto narrow = static_cast<float>(value);
  return fabs(value) < HUGE_VAL ? fmaxf(fminf(narrow, kLargest), -kLargest) : narrow;
}

}  // namespace softfuse
