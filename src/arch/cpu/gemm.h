// The CPU's GEMM: scalars of one operand times rows of vectors of the other.
#pragma once

#include "arch/cpu/transpose.h"

namespace softfuse::cpu {
inline namespace SOFTFUSE_ISA {

struct ScalarMatrix {
  const float* data;
  ptrdiff_t row_stride;
  ptrdiff_t depth_stride;
};

// Where an array of rows will not do.
struct VectorRows {
  SOFTFUSE_INLINE const Floats* operator[](int row) const {
    return reinterpret_cast<const Floats*>(data + row * pitch);
  }

  const float* data;
  ptrdiff_t pitch;
};

struct GemmSize {
  int rows;
  int depth;
  int vectors;
};

// One tile of the result, whose sums stay in registers.
template <int kRows, int kVectors>
SOFTFUSE_INLINE void micro_kernel(ScalarMatrix a, auto b, int depth, int first_row,
                                  int first_vector, auto take) {
  Floats sums[kRows][kVectors] = {};
  const float* scalars = a.data + first_row * a.row_stride;
  for (int k = 0; k < depth; ++k, scalars += a.depth_stride) {
#pragma GCC unroll 8
    for (int row = 0; row < kRows; ++row) {
#pragma GCC unroll 4
      for (int vector = 0; vector < kVectors; ++vector) {
        sums[row][vector] += scalars[row * a.row_stride] * b[k][first_vector + vector];
      }
    }
  }
#pragma GCC unroll 8
  for (int row = 0; row < kRows; ++row) {
#pragma GCC unroll 4
    for (int vector = 0; vector < kVectors; ++vector) {
      take(first_row + row, first_vector + vector, sums[row][vector]);
    }
  }
}

template <int kVectors>
SOFTFUSE_INLINE void multiply_columns(ScalarMatrix a, auto b, GemmSize size, int vector, auto take,
                                      auto between) {
  constexpr int kRows = kVectors == 1 ? 8 : 6;
  int row = 0;
  const auto take_micro_tiles = [&]<int kHeight>(std::integral_constant<int, kHeight>) {
    for (; row + kHeight <= size.rows; row += kHeight) {
      between(kHeight * kVectors);
      micro_kernel<kHeight, kVectors>(a, b, size.depth, row, vector, take);
    }
  };
  take_micro_tiles(std::integral_constant<int, kRows>());
  take_micro_tiles(std::integral_constant<int, 4>());
  take_micro_tiles(std::integral_constant<int, 2>());
  take_micro_tiles(std::integral_constant<int, 1>());
}

// Calls `take(row, vector, sum)` for each vector of a b, and now and then `between(vectors)` with
// how many come next.
template <class Rows, class Take, class Between = decltype([](int) {})>
SOFTFUSE_INLINE void multiply(ScalarMatrix a, Rows b, GemmSize size, Take take,
                              Between between = {}) {
  // Six rows of these fill three quarters of the registers.
  constexpr int kVectors = kLanes == 16 ? 4 : 2;
  int vector = 0;
  for (; vector + kVectors <= size.vectors; vector += kVectors) {
    multiply_columns<kVectors>(a, b, size, vector, take, between);
  }
  for (; vector < size.vectors; ++vector) multiply_columns<1>(a, b, size, vector, take, between);
}

// For operands with too few rows to fill the lanes, dot products run along them.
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
