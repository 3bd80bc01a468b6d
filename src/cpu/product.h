// The CPU's matrix product: scalars of one operand times rows of vectors of the other.
#pragma once

#include <cstddef>

#include "cpu/simd.h"

namespace softfuse::cpu {
inline namespace SOFTFUSE_ISA {

struct ScalarMatrix {
  const float* data;
  ptrdiff_t row_stride;
  ptrdiff_t depth_stride;
};

struct ProductSize {
  int rows;
  int depth;
  int vectors;
};

// One patch of the result, whose sums stay in registers.
template <int kRows, int kVectors, int kPitch, class Take>
SOFTFUSE_INLINE void multiply_patch(ScalarMatrix a, const Floats (*b)[kPitch], int depth,
                                    int first_row, int first_vector, Take take) {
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

template <int kVectors, int kPitch, class Take, class Between>
SOFTFUSE_INLINE void multiply_strip(ScalarMatrix a, const Floats (*b)[kPitch], ProductSize size,
                                    int vector, Take take, Between between) {
  constexpr int kRows = kVectors == 1 ? 8 : 6;
  int row = 0;
  for (; row + kRows <= size.rows; row += kRows) {
    between(kRows * kVectors);
    multiply_patch<kRows, kVectors>(a, b, size.depth, row, vector, take);
  }
  for (; row + 2 <= size.rows; row += 2) {
    multiply_patch<2, kVectors>(a, b, size.depth, row, vector, take);
  }
  if (row < size.rows) multiply_patch<1, kVectors>(a, b, size.depth, row, vector, take);
}

// Calls `take(row, vector, sum)` for each vector of a b, and now and then `between(vectors)` with
// how many come next.
template <int kPitch, class Take, class Between = decltype([](int) {})>
SOFTFUSE_INLINE void multiply(ScalarMatrix a, const Floats (*b)[kPitch], ProductSize size,
                              Take take, Between between = {}) {
  // Six rows of these fill three quarters of the registers.
  constexpr int kVectors = kLanes == 16 ? 4 : 2;
  int vector = 0;
  for (; vector + kVectors <= size.vectors; vector += kVectors) {
    multiply_strip<kVectors>(a, b, size, vector, take, between);
  }
  for (; vector < size.vectors; ++vector) multiply_strip<1>(a, b, size, vector, take, between);
}

}  // namespace SOFTFUSE_ISA
}  // namespace softfuse::cpu
