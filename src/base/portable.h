// What lets one definition serve the host and the device, with the standard headers that both have.
#pragma once

#include <array>
#include <cfloat>
#include <climits>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <type_traits>

#if defined(__CUDA_ARCH__) || defined(__HIP_DEVICE_COMPILE__)
#define SOFTFUSE_ON_GPU
#endif

#ifdef __CUDACC__
#define SOFTFUSE_INLINE __host__ __device__ __forceinline__
#define SOFTFUSE_RARELY_RUN __host__ __device__ __noinline__
#elif defined(__HIP__)
#define SOFTFUSE_INLINE __host__ __device__ __forceinline__
#define SOFTFUSE_RARELY_RUN SOFTFUSE_INLINE  // A call would need a stack in scratch memory.
#else
#define SOFTFUSE_INLINE [[gnu::always_inline]] inline
#define SOFTFUSE_RARELY_RUN [[gnu::noinline]]
#endif

#ifdef SOFTFUSE_ON_GPU
#define SOFTFUSE_UNROLL _Pragma("unroll")
#define SOFTFUSE_UNROLL_BY_4 _Pragma("unroll 4")
#define SOFTFUSE_DO_NOT_UNROLL _Pragma("unroll 1")
#else
#define SOFTFUSE_UNROLL
#define SOFTFUSE_UNROLL_BY_4
#define SOFTFUSE_DO_NOT_UNROLL
#endif

namespace softfuse {

inline constexpr float kInfinity = INFINITY;
inline constexpr float kNaN = NAN;
inline constexpr float kLog2E = 1.4426950408889634F;

template <class To, class From>
SOFTFUSE_INLINE To bits_as(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

// On the host the address may have any alignment: weights that are mapped from a file do.
template <class T>
SOFTFUSE_INLINE T load_from(const std::byte* address) {
#ifdef SOFTFUSE_ON_GPU
  return *reinterpret_cast<const T*>(address);
#else
  T value;
  memcpy(&value, address, sizeof(T));
  return value;
#endif
}

// Of a positive number.
SOFTFUSE_INLINE int leading_zeros(int value) {
#ifdef SOFTFUSE_ON_GPU
  return __clz(value);
#else
  return __builtin_clz(value);
#endif
}

// The places of the lowest and the highest bit that are set, of a number that is not 0.
SOFTFUSE_INLINE int lowest_bit(uint64_t bits) {
#ifdef SOFTFUSE_ON_GPU
  return __ffsll(static_cast<long long>(bits)) - 1;
#else
  return __builtin_ffsll(static_cast<long long>(bits)) - 1;
#endif
}

SOFTFUSE_INLINE int highest_bit(uint64_t bits) {
#ifdef SOFTFUSE_ON_GPU
  return 63 - __clzll(static_cast<long long>(bits));
#else
  return 63 - __builtin_clzll(bits);
#endif
}

// Correctly rounded, which `/` is not in the kernels.
SOFTFUSE_INLINE float divide_exactly(float a, float b) {
#ifdef SOFTFUSE_ON_GPU
  return __fdiv_rn(a, b);
#else
  return a / b;
#endif
}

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
SOFTFUSE_INLINE constexpr T min(T a, T b) {
  return b < a ? b : a;
}

template <class T>
SOFTFUSE_INLINE constexpr T max(T a, T b) {
  return a < b ? b : a;
}

template <class T>
SOFTFUSE_INLINE constexpr T clamp(T value, T low, T high) {
  return min(max(value, low), high);
}

}  // namespace softfuse
