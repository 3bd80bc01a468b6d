// The vector types and intrinsics of CUDA C++ that the kernels use.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <cstring>
#include <utility>

#include "machine/cta.h"
#include "machine/memory.h"
#include "machine/warp.h"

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

inline void __syncthreads() { softfuse::emulator::barrier_sync(0, softfuse::emulator::kWholeCta); }
inline int __syncthreads_or(int predicate) {
  return softfuse::emulator::barrier_sync(0, softfuse::emulator::kWholeCta, predicate != 0);
}
inline void __syncwarp(unsigned mask = softfuse::emulator::kFullMask) {
  softfuse::emulator::bar_warp_sync(mask);
}

inline unsigned __ballot_sync(unsigned mask, int predicate) {
  return softfuse::emulator::vote_ballot(mask, predicate != 0);
}
inline int __any_sync(unsigned mask, int predicate) { return __ballot_sync(mask, predicate) != 0; }
inline int __all_sync(unsigned mask, int predicate) { return !__any_sync(mask, !predicate); }

template <class T>
T __shfl_sync(unsigned mask, T value, int source_lane) {
  static_assert(sizeof(T) <= sizeof(uint64_t));
  uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof(T));
  bits = softfuse::emulator::shfl_sync(mask, bits, source_lane);
  std::memcpy(&value, &bits, sizeof(T));
  return value;
}
template <class T>
T __shfl_xor_sync(unsigned mask, T value, int lane_mask) {
  return __shfl_sync(mask, value, softfuse::emulator::lane_id() ^ lane_mask);
}
template <class T>
T __shfl_up_sync(unsigned mask, T value, int delta) {
  const int lane = softfuse::emulator::lane_id();
  return __shfl_sync(mask, value, lane >= delta ? lane - delta : lane);
}

inline int __reduce_min_sync(unsigned mask, int value) {
  for (int distance = std::popcount(mask) / 2; distance > 0; distance /= 2) {
    value = std::min(value, __shfl_xor_sync(mask, value, distance));
  }
  return value;
}
inline int __reduce_max_sync(unsigned mask, int value) { return ~__reduce_min_sync(mask, ~value); }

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
