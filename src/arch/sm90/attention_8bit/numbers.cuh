// A thread's run of values, on its way from the caller's type to 8 bits.
#pragma once

#include "arch/cuda/ptx/numbers.cuh"
#include "base/view.h"

namespace softfuse::sm90::eight_bit {

// The last bit of a float near this is worth 1. So a float that is added to it is rounded to an
// integer in its low bits, and an integer that is added to its bits becomes a float.
inline constexpr float kIntegerOrigin = 0x1.8p23F;

template <class Narrow>
inline constexpr float kLargest = std::is_same_v<Narrow, int8_t> ? 127 : 448;

// `kCount` neighbours in a row of whole, aligned vectors. Loading them does not wait for them.
template <class Stored, int kCount>
class Run {
 public:
  // They are zeros past the row's `columns`.
  SOFTFUSE_DEVICE void load(const std::byte* row, int first, int columns) {
#pragma unroll
    for (int i = 0; i < kCount; i += kVecCount) {
      vecs_[i / kVecCount] = {};
      if (first + i < columns)
        vecs_[i / kVecCount] = *reinterpret_cast<const Words*>(row + (first + i) * sizeof(Stored));
    }
  }

  SOFTFUSE_DEVICE float operator[](int i) const {
    const uint32_t word = vecs_[i / kVecCount].values[i % kVecCount * sizeof(Stored) / 4];
    if constexpr (sizeof(Stored) == 2) {
      return ptx::unpack<Stored>(word, i % 2);
    } else {
      const uint2 pairs = ptx::widen_fp8<Stored>(word);
      return ptx::unpack<Float16>(i % 4 < 2 ? pairs.x : pairs.y, i % 2);
    }
  }

  // Of FP8 values.
  SOFTFUSE_DEVICE uint4 bytes(bool negate) const {
    const uint32_t signs = negate ? 0x80808080 : 0;
    const auto& words = vecs_[0].values;
    return {words[0] ^ signs, words[1] ^ signs, words[2] ^ signs, words[3] ^ signs};
  }

 private:
  static constexpr int kVecCount = min<int>(kCount, 16 / sizeof(Stored));
  using Words = Vec<uint32_t, kVecCount * sizeof(Stored) / 4>;

  Words vecs_[kCount / kVecCount];
};

// The largest size among some values. NaN is the largest of all, so that no scale hides it.
struct LargestSize {
  SOFTFUSE_DEVICE void add(float value) { bits = max(bits, bits_as<int>(value) & INT32_MAX); }
  SOFTFUSE_DEVICE float value() const { return bits_as<float>(bits); }

  int bits = bits_as<int>(0x1p-116F);  // A scale and its inverse then stay finite.
};

template <class Narrow>
SOFTFUSE_DEVICE uint32_t narrow(float a, float b, float c, float d) {
  if constexpr (std::is_same_v<Narrow, int8_t>) {
    const auto pair = [](float low, float high) {
      return __byte_perm(bits_as<uint32_t>(low + kIntegerOrigin),
                         bits_as<uint32_t>(high + kIntegerOrigin), 0x40);
    };
    return __byte_perm(pair(a, b), pair(c, d), 0x5410);
  } else {
    uint32_t word;
    asm volatile(
        "{ .reg .b16 low, high;\n"
        "cvt.rn.satfinite.e4m3x2.f32 low, %2, %1; cvt.rn.satfinite.e4m3x2.f32 high, %4, %3;\n"
        "mov.b32 %0, {low, high}; }"
        : "=r"(word)
        : "f"(a), "f"(b), "f"(c), "f"(d));
    return word;
  }
}

// Of `value(0)` to `value(15)`.
template <class Narrow>
SOFTFUSE_DEVICE uint4 narrow_vec(auto value) {
  const auto word = [&](int i) {
    return narrow<Narrow>(value(i), value(i + 1), value(i + 2), value(i + 3));
  };
  return {word(0), word(4), word(8), word(12)};
}

}  // namespace softfuse::sm90::eight_bit
