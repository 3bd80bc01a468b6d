// Dot products along the lanes, for operands with too few rows to fill them.
#pragma once

#include "arch/cpu/gemm.h"
#include "arch/cpu/transpose.h"

namespace softfuse::cpu {
inline namespace SOFTFUSE_ISA {

inline constexpr int kDotRows = 4;
inline constexpr int kDotColumns = kLanes / kDotRows;

// Lane `column * kDotRows + row` is a[row] . b[column]. Columns from `count` on repeat the last.
SOFTFUSE_INLINE Floats take_dots(VectorRows a, VectorRows b, int count, int vectors) {
  Floats sums[kLanes] = {};
  for (int vector = 0; vector < vectors; ++vector) {
#pragma GCC unroll 16
    for (int lane = 0; lane < kLanes; ++lane) {
      sums[lane] += a[lane % kDotRows][vector] * b[min(lane / kDotRows, count - 1)][vector];
    }
  }
  constexpr std::make_integer_sequence<int, kLanes> kEach;
#pragma GCC unroll 4
  for (int half = kLanes / 2; half > 0; half /= 2) {
#pragma GCC unroll 8
    for (int i = 0; i < half; ++i) {
      sums[i] =
          zip<0>(sums[i], sums[i + half], kEach) + zip<kLanes / 2>(sums[i], sums[i + half], kEach);
    }
  }
  return sums[0];
}

}  // namespace SOFTFUSE_ISA
}  // namespace softfuse::cpu
