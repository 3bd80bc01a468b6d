// What nvcc gives a .cu file before its first line, for clang's HIP mode. The build includes this
// in the same way. HIP's own headers would give these names the meaning of 64-lane warps.
#pragma once

#include <math.h>

#include <cstdint>
#include <cstring>
#include <type_traits>
// These spell an attribute __noinline__, so they come before that is a macro.
#include <memory>
#include <string>

#define __host__ __attribute__((host))
#define __device__ __attribute__((device))
#define __global__ __attribute__((global))
#define __shared__ __attribute__((shared))
#define __grid_constant__
#define __forceinline__ inline __attribute__((always_inline))
// A call would need a stack in scratch memory.
#define __noinline__ __attribute__((always_inline))
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __launch_bounds__(threads, ...)                   \
  __attribute__((amdgpu_flat_work_group_size(1, threads), \
                 amdgpu_waves_per_eu(((threads)__VA_OPT__(*(__VA_ARGS__)) + 255) / 256)))
#define SOFTFUSE_DEVICE __device__ __forceinline__

#include "arch/cdna/math.cuh"

// clang's stub for each kernel calls this.
struct dim3 {
  unsigned x, y, z;
};
extern "C" int hipLaunchKernel(const void*, dim3, dim3, void**, size_t, void*);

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

#define blockIdx (softfuse::cdna::Index{__builtin_amdgcn_workgroup_id_x()})
#define blockDim (softfuse::cdna::Index{__builtin_amdgcn_workgroup_size_x()})
#define gridDim (softfuse::cdna::Index{__builtin_amdgcn_grid_size_x() / blockDim.x})

template <class T>
SOFTFUSE_DEVICE T atomicAdd(T* address, std::type_identity_t<T> value) {
  return __hip_atomic_fetch_add(address, value, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT);
}
template <class T>
SOFTFUSE_DEVICE T atomicMax(T* address, std::type_identity_t<T> value) {
  return __hip_atomic_fetch_max(address, value, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT);
}

// No result depends on a cache hint.
template <class T>
SOFTFUSE_DEVICE T __ldcg(const T* address) {
  return *address;
}
template <class T>
SOFTFUSE_DEVICE void __stcg(T* address, std::type_identity_t<T> value) {
  *address = value;
}
#define __ldcs __ldcg
#define __stcs __stcg

SOFTFUSE_DEVICE void* __cvta_shared_to_generic(uint32_t address) {
  return (void*)reinterpret_cast<__attribute__((address_space(3))) void*>(address);
}

SOFTFUSE_DEVICE int __popc(unsigned bits) { return __builtin_popcount(bits); }
SOFTFUSE_DEVICE int __clz(int bits) { return __builtin_clz(bits); }
SOFTFUSE_DEVICE int __clzll(long long bits) { return __builtin_clzll(bits); }
SOFTFUSE_DEVICE int __ffsll(long long bits) { return __builtin_ffsll(bits); }
SOFTFUSE_DEVICE float __fdiv_rn(float a, float b) { return a / b; }
SOFTFUSE_DEVICE float __fmul_rn(float a, float b) {
#pragma clang fp contract(off)
  return a * b;
}

// v_perm_b32 has a byte for each selector, and takes the high word first.
SOFTFUSE_DEVICE unsigned __byte_perm(unsigned low, unsigned high, unsigned nibbles) {
  const unsigned halves = (nibbles | nibbles << 8) & 0x00FF00FF;
  return __builtin_amdgcn_perm(high, low, (halves | halves << 4) & 0x07070707);
}

#include "arch/cdna/warps.cuh"
