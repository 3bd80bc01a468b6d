// The intrinsics of CUDA C++ that concern a warp or a CTA.
#pragma once

#include "nvidia/warp.h"

inline const auto& threadIdx = softfuse::emulator::special_registers.tid;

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
