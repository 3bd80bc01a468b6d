// wgmma on 8-bit operands, which cannot be transposed.
#pragma once

#include "arch/sm90/ptx/wgmma.cuh"

namespace softfuse::ptx {

inline constexpr int kByteMmaDepth = 32;

// clang-format off
SOFTFUSE_WGMMA_OF(Float8E4M3, "k32.f32.e4m3.e4m3", SOFTFUSE_DROP, 64, 32, 32, 33, 34, 35, 36, 37, 38)
SOFTFUSE_WGMMA_OF(Float8E4M3, "k32.f32.e4m3.e4m3", SOFTFUSE_DROP, 128, 64, 64, 65, 66, 67, 68, 69, 70)

#define SOFTFUSE_BITS_4(i) "+r"(d[i]), "+r"(d[i + 1]), "+r"(d[i + 2]), "+r"(d[i + 3])
#define SOFTFUSE_BITS_16(i) SOFTFUSE_BITS_4(i), SOFTFUSE_BITS_4(i + 4), SOFTFUSE_BITS_4(i + 8), \
  SOFTFUSE_BITS_4(i + 12)

// For N = 128. It adds the integer products to the bits of the floats.
SOFTFUSE_DEVICE void add_int8_wgmma(float (&floats)[64], MatrixDescriptor a, MatrixDescriptor b) {
  auto& d = reinterpret_cast<int(&)[64]>(floats);
  asm volatile("wgmma.mma_async.sync.aligned.m64n128k32.s32.s8.s8 {" SOFTFUSE_NAMES_64 "}, %64, %65, 1;"
      : SOFTFUSE_BITS_16(0), SOFTFUSE_BITS_16(16), SOFTFUSE_BITS_16(32), SOFTFUSE_BITS_16(48)
      : "l"(a.bits()), "l"(b.bits()));
}
// clang-format on

}  // namespace softfuse::ptx
