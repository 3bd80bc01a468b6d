// What lets one definition serve the host and the device.
#pragma once

#include <cmath>
#include <cstdint>

#ifdef __CUDACC__
#define SOFTFUSE_INLINE __host__ __device__ __forceinline__
#else
#define SOFTFUSE_INLINE [[gnu::always_inline]] inline
#endif

namespace softfuse {

inline constexpr float kInfinity = INFINITY;
inline constexpr float kNaN = NAN;
inline constexpr float kLog2E = 1.4426950408889634F;

// For counts, which are never negative. Unlike the usual formula, it cannot overflow.
template <class Int>
SOFTFUSE_INLINE constexpr Int ceil_div(Int count, Int divisor) {
  return count == 0 ? 0 : (count - 1) / divisor + 1;
}

template <class Int>
SOFTFUSE_INLINE constexpr Int round_up(Int count, Int multiple) {
  return ceil_div(count, multiple) * multiple;
}

// std::min and its relatives take references, which device code cannot form to a constant.
template <class T>
SOFTFUSE_INLINE constexpr T lesser(T a, T b) {
  return b < a ? b : a;
}

template <class T>
SOFTFUSE_INLINE constexpr T greater(T a, T b) {
  return a < b ? b : a;
}

template <class T>
SOFTFUSE_INLINE constexpr T clamped(T value, T low, T high) {
  return lesser(greater(value, low), high);
}

}  // namespace softfuse
