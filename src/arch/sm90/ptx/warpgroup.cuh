// Warpgroups and their registers, and the instructions for one warp that Hopper adds.
#pragma once

#include <cstdint>

#include "arch/cuda/ptx/warp.cuh"

namespace softfuse::ptx {

inline constexpr int kWarpgroupWarps = 4;
inline constexpr int kWarpgroupThreads = kWarpgroupWarps * kWarpThreads;

// True in exactly one lane of a converged warp.
SOFTFUSE_DEVICE bool elect_one() {
  uint32_t elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, %1; selp.u32 %0, 1, 0, p; }"
               : "=r"(elected)
               : "n"(kAllLanes));
  return elected != 0;
}

// All four warps of a warpgroup must make these calls.
template <int kRegisters>
SOFTFUSE_DEVICE void setmaxnreg_dec() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
SOFTFUSE_DEVICE void setmaxnreg_inc() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

SOFTFUSE_DEVICE void stmatrix(uint32_t row_address, const uint32_t* registers) {
  asm volatile(
      "stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row_address),
      "r"(registers[0]), "r"(registers[1]), "r"(registers[2]), "r"(registers[3])
      : "memory");
}

}  // namespace softfuse::ptx
