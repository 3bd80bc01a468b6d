// Warps and warpgroups: identity, registers, and instructions that act on one warp.
#pragma once

#include <cstdint>
#include <type_traits>

#include "math/element.h"

#define SOFTFUSE_DEVICE __device__ __forceinline__

namespace softfuse::hw {

inline constexpr int kWarpThreads = 32;
inline constexpr int kWarpgroupWarps = 4;
inline constexpr int kWarpgroupThreads = kWarpgroupWarps * kWarpThreads;
inline constexpr uint32_t kAllLanes = 0xFFFFFFFF;

SOFTFUSE_DEVICE int lane() { return threadIdx.x % kWarpThreads; }

// Tells the compiler that all lanes hold the same value, so that what follows from it can live in
// the uniform registers that wgmma and TMA read.
SOFTFUSE_DEVICE int uniform(int value) { return __shfl_sync(kAllLanes, value, 0); }

SOFTFUSE_DEVICE int warp() { return uniform(threadIdx.x / kWarpThreads); }

// Hides a value's origin. The compiler would otherwise compute what follows from it once, outside
// the main loop, and keep that in registers that the loop needs.
SOFTFUSE_DEVICE int opaque(int value) {
  asm volatile("" : "+r"(value));
  return value;
}

// True in exactly one lane of a converged warp.
SOFTFUSE_DEVICE bool elect_lane() {
  uint32_t elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, %1; selp.u32 %0, 1, 0, p; }"
               : "=r"(elected)
               : "n"(kAllLanes));
  return elected != 0;
}

SOFTFUSE_DEVICE uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// All four warps of a warpgroup must make these calls.
template <int kRegisters>
SOFTFUSE_DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
SOFTFUSE_DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// Four 8 x 8 matrices of 16-bit values. Lanes 8m to 8m + 7 give the row addresses of matrix m.
SOFTFUSE_DEVICE void load_matrices(uint32_t* registers, uint32_t row_address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(registers[0]), "=r"(registers[1]), "=r"(registers[2]), "=r"(registers[3])
               : "r"(row_address)
               : "memory");
}

SOFTFUSE_DEVICE void load_transposed_matrices(uint32_t* registers, uint32_t row_address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(registers[0]), "=r"(registers[1]), "=r"(registers[2]), "=r"(registers[3])
               : "r"(row_address)
               : "memory");
}

SOFTFUSE_DEVICE void store_matrices(uint32_t row_address, const uint32_t* registers) {
  asm volatile(
      "stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row_address),
      "r"(registers[0]), "r"(registers[1]), "r"(registers[2]), "r"(registers[3])
      : "memory");
}

// Volatile, or the compiler moves these past a later branch and keeps both floats alive until then.
template <class Element>
SOFTFUSE_DEVICE uint32_t pack(float low, float high) {
  uint32_t pair;
  if constexpr (std::is_same_v<Element, BFloat16>) {
    asm volatile("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm volatile("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

template <class Element>
SOFTFUSE_DEVICE float unpack(uint32_t pair, int half) {
  if constexpr (std::is_same_v<Element, BFloat16>) {
    return bits_as<float>(half == 0 ? pair << 16 : pair & 0xFFFF0000);
  } else {
    return static_cast<float>(bits_as<Float16>(static_cast<uint16_t>(pair >> 16 * half)));
  }
}

SOFTFUSE_DEVICE uint32_t round_to_tf32(float value) {
  uint32_t bits;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));
  return bits;
}

// Each in the low byte of a half. It saturates; the other format is e5m2.
#if __CUDA_ARCH__ < 890
__device__ __noinline__ inline uint32_t pack_fp8(bool is_e4m3, float low, float high) {
  return is_e4m3 ? Float8E4M3(low).bits | Float8E4M3(high).bits << 16
                 : Float8E5M2(low).bits | Float8E5M2(high).bits << 16;
}
#else
SOFTFUSE_DEVICE uint32_t pack_fp8(bool is_e4m3, float low, float high) {
  uint16_t e4m3;
  uint16_t e5m2;
  asm volatile("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(e4m3) : "f"(high), "f"(low));
  asm volatile("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(e5m2) : "f"(high), "f"(low));
  return __byte_perm(e4m3, e5m2, is_e4m3 ? 0x1100 : 0x5544);
}
#endif

// Four FP8 values as two pairs of float16, which holds them all exactly.
template <class Narrow>
SOFTFUSE_DEVICE uint2 widen_fp8(uint32_t word) {
  if constexpr (std::is_same_v<Narrow, Float8E5M2>) {
    return {__byte_perm(word, 0, 0x1404), __byte_perm(word, 0, 0x3424)};
  } else {
    uint2 pairs;
    asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2;\n"
        "cvt.rn.f16x2.e4m3x2 %0, low; cvt.rn.f16x2.e4m3x2 %1, high; }"
        : "=r"(pairs.x), "=r"(pairs.y)
        : "r"(word));
    return pairs;
  }
}

SOFTFUSE_DEVICE float exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

SOFTFUSE_DEVICE float tanh(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

}  // namespace softfuse::hw
