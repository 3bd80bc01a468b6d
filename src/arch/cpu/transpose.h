// Transposes a matrix of floats, one square block of vectors at a time.
#pragma once

#include <utility>

#include "arch/cpu/simd.h"

namespace softfuse::cpu {
inline namespace SOFTFUSE_ISA {

// Lanes of a and b in turn, from lane `kFirst` of each.
template <int kFirst, int... kLane>
SOFTFUSE_INLINE Floats zip(Floats a, Floats b, std::integer_sequence<int, kLane...> /*lanes*/) {
  return __builtin_shufflevector(a, b, (kFirst + kLane / 2 + kLane % 2 * kLanes)...);
}

// A square of `kLanes` rows. Each round moves one bit of a value's row to its lane.
SOFTFUSE_INLINE void transpose_square(const float* from, ptrdiff_t from_pitch, float* to,
                                      ptrdiff_t to_pitch) {
  constexpr std::make_integer_sequence<int, kLanes> kEach;
  constexpr int kHalf = kLanes / 2;
  Floats rows[kLanes];
#pragma GCC unroll 16
  for (int row = 0; row < kLanes; ++row) rows[row] = load(from + row * from_pitch);
#pragma GCC unroll 4
  for (int bit = 1; bit < kLanes; bit *= 2) {
    Floats zipped[kLanes];
#pragma GCC unroll 8
    for (ptrdiff_t row = 0; row < kHalf; ++row) {
      zipped[2 * row] = zip<0>(rows[row], rows[row + kHalf], kEach);
      zipped[2 * row + 1] = zip<kHalf>(rows[row], rows[row + kHalf], kEach);
    }
#pragma GCC unroll 16
    for (int row = 0; row < kLanes; ++row) rows[row] = zipped[row];
  }
#pragma GCC unroll 16
  for (int row = 0; row < kLanes; ++row) store(to + row * to_pitch, rows[row]);
}

// `from` has these rows and columns.
SOFTFUSE_INLINE void transpose(const float* from, ptrdiff_t from_pitch, float* to,
                               ptrdiff_t to_pitch, int rows, int columns) {
  for (int row = 0; row < rows; row += kLanes) {
    for (int column = 0; column < columns; column += kLanes) {
      if (row + kLanes <= rows && column + kLanes <= columns) {
        transpose_square(from + row * from_pitch + column, from_pitch, to + column * to_pitch + row,
                         to_pitch);
        continue;
      }
      for (int i = row; i < min(row + kLanes, rows); ++i) {
        for (int j = column; j < min(column + kLanes, columns); ++j)
          to[j * to_pitch + i] = from[i * from_pitch + j];
      }
    }
  }
}

}  // namespace SOFTFUSE_ISA
}  // namespace softfuse::cpu
