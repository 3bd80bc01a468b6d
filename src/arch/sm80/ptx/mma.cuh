// mma.sync, the MMA of one warp: 16 rows by 8 columns, over 32 bytes of depth.
#pragma once

#include "arch/cuda/ptx/warp.cuh"
#include "base/element.h"

namespace softfuse::ptx {

inline constexpr int kMmaDepthBytes = 32;

#define SOFTFUSE_MMA(shape, type)                                            \
  asm("mma.sync.aligned." shape ".row.col.f32." type "." type                \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])           \
      : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "r"(right[0]), "r"(right[1]))

// Floats are read as TF32: their low bits are dropped.
template <class Element>
SOFTFUSE_DEVICE void mma_sync(float* sums, const uint32_t* left, const uint32_t* right) {
  if constexpr (std::is_same_v<Element, BFloat16>) {
    SOFTFUSE_MMA("m16n8k16", "bf16");
  } else if constexpr (std::is_same_v<Element, Float16>) {
    SOFTFUSE_MMA("m16n8k16", "f16");
  } else {
    SOFTFUSE_MMA("m16n8k8", "tf32");
  }
}

#undef SOFTFUSE_MMA

SOFTFUSE_DEVICE uint32_t multiply_halves(uint32_t a, uint32_t b) {
  asm("mul.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

}  // namespace softfuse::ptx
