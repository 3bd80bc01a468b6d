// A warp's identity, and the instructions that act on one warp.
#pragma once

#include <cstdint>

#define SOFTFUSE_DEVICE __device__ __forceinline__

namespace softfuse::ptx {

inline constexpr int kWarpThreads = 32;
inline constexpr uint32_t kAllLanes = 0xFFFFFFFF;

SOFTFUSE_DEVICE int lane() { return threadIdx.x % kWarpThreads; }

// An order of each warp's threads in which neighbours should access neighbouring addresses.
SOFTFUSE_DEVICE unsigned copying_thread() { return threadIdx.x; }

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

SOFTFUSE_DEVICE uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// Four 8 x 8 matrices of 16-bit values. Lanes 8m to 8m + 7 give the row addresses of matrix m.
SOFTFUSE_DEVICE void ldmatrix(uint32_t* registers, uint32_t row_address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(registers[0]), "=r"(registers[1]), "=r"(registers[2]), "=r"(registers[3])
               : "r"(row_address)
               : "memory");
}

SOFTFUSE_DEVICE void ldmatrix_trans(uint32_t* registers, uint32_t row_address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(registers[0]), "=r"(registers[1]), "=r"(registers[2]), "=r"(registers[3])
               : "r"(row_address)
               : "memory");
}

}  // namespace softfuse::ptx
