// Emulates the header of this name under src/, less what only Hopper's kernels use.
#pragma once

#include <cstddef>
#include <cstdint>

#include "arch/cuda/ptx/warp.cuh"
#include "machine/memory.h"

namespace softfuse::ptx {

inline constexpr int kCopyBytes = 16;

inline void cp_async(uint32_t destination, const std::byte* source, bool is_live) {
  emulator::cp_async(destination, source, kCopyBytes, /*ignores_source=*/!is_live);
}

inline void cp_async_if(uint32_t destination, const std::byte* source, bool is_wanted) {
  if (is_wanted) cp_async(destination, source, /*is_live=*/true);
}

template <int kBytes>
void cp_async_part(uint32_t destination, const std::byte* source, bool is_live) {
  emulator::cp_async(destination, source, kBytes, /*ignores_source=*/!is_live);
}

inline void cp_async_commit() { emulator::cp_async_commit_group(); }

template <int kPendingGroups>
void cp_async_wait() {
  emulator::cp_async_wait_group(kPendingGroups);
}

inline void cp_async_wait_all() {
  cp_async_commit();
  cp_async_wait<0>();
}

inline uint4 load_shared(uint32_t address) {
  return *reinterpret_cast<const uint4*>(emulator::access_shared(address, sizeof(uint4)));
}

inline void store_shared(uint32_t address, uint4 words) {
  *reinterpret_cast<uint4*>(emulator::access_shared(address, sizeof(uint4))) = words;
}

inline void add_to_global(float* address, float value) { atomicAdd(address, value); }

inline void add_to_global(float2* address, float2 pair) {
  emulator::check_alignment(address, sizeof(float2));
  add_to_global(&address->x, pair.x);
  add_to_global(&address->y, pair.y);
}

inline void prefetch(const void*) {}

template <class Params>
void prefetch_parameters(const Params&) {}

}  // namespace softfuse::ptx
