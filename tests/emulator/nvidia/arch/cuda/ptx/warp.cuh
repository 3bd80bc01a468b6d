// Emulates the header of this name under src/.
#pragma once

#include <cstdint>

#include "machine/memory.h"
#include "nvidia/warp.h"

namespace softfuse::ptx {

inline constexpr int kWarpThreads = emulator::kLanes;
inline constexpr uint32_t kAllLanes = emulator::kFullMask;

inline int lane() { return threadIdx.x % kWarpThreads; }
inline unsigned copying_thread() { return threadIdx.x; }
inline int uniform(int value) { return __shfl_sync(kAllLanes, value, 0); }
inline int warp() { return uniform(threadIdx.x / kWarpThreads); }
inline int opaque(int value) { return value; }

inline uint32_t shared_address(const void* pointer) { return emulator::to_shared_address(pointer); }

inline void ldmatrix(uint32_t* registers, uint32_t row_address) {
  emulator::ldmatrix_x4(registers, row_address, /*is_transposed=*/false);
}

inline void ldmatrix_trans(uint32_t* registers, uint32_t row_address) {
  emulator::ldmatrix_x4(registers, row_address, /*is_transposed=*/true);
}

}  // namespace softfuse::ptx
