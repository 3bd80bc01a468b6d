// A single thread's accesses: shared memory 16 bytes at a time, cp.async and prefetches.
#pragma once

#include <cstddef>
#include <cstdint>

#include "arch/cuda/ptx/warp.cuh"

namespace softfuse::ptx {

inline constexpr int kCopyBytes = 16;

// If not `is_live`, it writes zeros and reads nothing.
SOFTFUSE_DEVICE void cp_async(uint32_t destination, const std::byte* source, bool is_live) {
  asm volatile(
      "{ .reg .pred p; setp.eq.u32 p, %2, 0; cp.async.cg.shared.global.L2::128B [%0], [%1], 16, p; "
      "}" ::"r"(destination),
      "l"(source), "r"(uint32_t{is_live})
      : "memory");
}

// If not `is_wanted`, it does nothing.
SOFTFUSE_DEVICE void cp_async_if(uint32_t destination, const std::byte* source, bool is_wanted) {
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %2, 0; @p cp.async.cg.shared.global [%0], [%1], 16; }" ::"r"(
          destination),
      "l"(source), "r"(uint32_t{is_wanted})
      : "memory");
}

// As `cp_async`, for 4 or 8 bytes.
template <int kBytes>
SOFTFUSE_DEVICE void cp_async_part(uint32_t destination, const std::byte* source, bool is_live) {
  asm volatile(
      "{ .reg .pred p; setp.eq.u32 p, %2, 0; cp.async.ca.shared.global.L2::128B [%0], [%1], %3, p; "
      "}" ::"r"(destination),
      "l"(source), "r"(uint32_t{is_live}), "n"(kBytes)
      : "memory");
}

// The thread's copies since the last call become one cp.async group.
SOFTFUSE_DEVICE void cp_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int kPendingGroups>
SOFTFUSE_DEVICE void cp_async_wait() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPendingGroups) : "memory");
}

SOFTFUSE_DEVICE void cp_async_wait_all() { asm volatile("cp.async.wait_all;" ::: "memory"); }

SOFTFUSE_DEVICE uint4 load_shared(uint32_t address) {
  uint4 words;
  asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
               : "r"(address)
               : "memory");
  return words;
}

// The compiler leaves it where it stands.
SOFTFUSE_DEVICE float2 load_shared_pair(const float2* pair) {
  float2 values;
  asm volatile("ld.volatile.shared.v2.f32 {%0, %1}, [%2];"
               : "=f"(values.x), "=f"(values.y)
               : "r"(shared_address(pair))
               : "memory");
  return values;
}

SOFTFUSE_DEVICE void store_shared(uint32_t address, uint4 words) {
  asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(words.x),
               "r"(words.y), "r"(words.z), "r"(words.w)
               : "memory");
}

SOFTFUSE_DEVICE void store_global(std::byte* address, uint32_t word, uint64_t policy) {
  asm volatile("st.global.L1::no_allocate.L2::cache_hint.b32 [%0], %1, %2;" ::"l"(address),
               "r"(word), "l"(policy));
}

SOFTFUSE_DEVICE void store_global(std::byte* address, uint2 words, uint64_t policy) {
  asm volatile("st.global.L1::no_allocate.L2::cache_hint.v2.b32 [%0], {%1, %2}, %3;" ::"l"(address),
               "r"(words.x), "r"(words.y), "l"(policy));
}

// These do not wait for the old values.
SOFTFUSE_DEVICE void add_to_global(float* address, float value) {
  asm volatile("red.global.add.f32 [%0], %1;" ::"l"(address), "f"(value) : "memory");
}

SOFTFUSE_DEVICE void add_to_global(float2* address, float2 pair) {
#if __CUDA_ARCH__ >= 900
  asm volatile("red.global.add.v2.f32 [%0], {%1, %2};" ::"l"(address), "f"(pair.x), "f"(pair.y)
               : "memory");
#else
  add_to_global(&address->x, pair.x);
  add_to_global(&address->y, pair.y);
#endif
}

// From compute capability 9.0 on.
SOFTFUSE_DEVICE void add_to_global(float4* address, float4 quad) {
  asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(address), "f"(quad.x),
               "f"(quad.y), "f"(quad.z), "f"(quad.w)
               : "memory");
}

SOFTFUSE_DEVICE void prefetch(const void* address) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(address));
}

// Brings a kernel's parameters into the constant cache, all at once and not a line at each first
// use. There is no instruction for that, so it reads them, and gives the result a use that does
// nothing.
template <class Params>
SOFTFUSE_DEVICE void prefetch_parameters(const Params& params) {
  uint32_t bits = 0;
#pragma unroll
  for (int word = 0; word < sizeof(Params) / 4; word += 16)
    bits ^= reinterpret_cast<const uint32_t*>(&params)[word];
  if (bits == 1) __nanosleep(0);
}

}  // namespace softfuse::ptx
