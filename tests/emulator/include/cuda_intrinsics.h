// The vector types of CUDA C++, and the intrinsics that concern one thread.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <cstring>
#include <utility>

#include "machine/cta.h"
#include "machine/memory.h"

struct alignas(8) uint2 {
  unsigned x, y;
};
struct alignas(16) uint4 {
  unsigned x, y, z, w;
};
struct alignas(8) float2 {
  float x, y;
};
struct alignas(16) float4 {
  float x, y, z, w;
};

// No other thread runs between the load and the store.
template <class T>
T atomicAdd(T* address, std::type_identity_t<T> value) {
  return std::exchange(*address, *address + value);
}
template <class T>
T atomicMax(T* address, std::type_identity_t<T> value) {
  return std::exchange(*address, std::max(*address, value));
}

// Cache hints change nothing here.
template <class T>
T __ldcg(const T* address) {
  softfuse::emulator::check_alignment(address, sizeof(T));
  return *address;
}
template <class T>
void __stcg(T* address, std::type_identity_t<T> value) {
  softfuse::emulator::check_alignment(address, sizeof(T));
  *address = value;
}
#define __ldcs __ldcg
#define __stcs __stcg

inline void* __cvta_shared_to_generic(uint32_t address) {
  return softfuse::emulator::to_generic_address(address);
}

inline int __popc(unsigned bits) { return std::popcount(bits); }
inline int __clz(int bits) { return std::countl_zero(static_cast<unsigned>(bits)); }
inline int __clzll(long long bits) { return std::countl_zero(static_cast<uint64_t>(bits)); }
inline int __ffsll(long long bits) { return __builtin_ffsll(bits); }
inline float __fmul_rn(float a, float b) { return a * b; }
inline float __fdiv_rn(float a, float b) { return a / b; }

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selectors) {
  const uint64_t bytes = uint64_t{high} << 32 | low;
  unsigned result = 0;
  for (int i = 0; i < 4; ++i) result |= (bytes >> 8 * (selectors >> 4 * i & 7) & 0xFF) << 8 * i;
  return result;
}
