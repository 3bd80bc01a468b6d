// How the float32 sums of dQ lie in memory: in tiles of 16 rows, each in the order of a warp's
// accumulator, so that an atomic instruction covers whole sectors.
#pragma once

#include "arch/cuda/ptx/warp.cuh"
#include "arch/cuda/tile/fragment_map.h"

namespace softfuse::backward::sm80 {

inline constexpr int kDqTileColumns = 32;
inline constexpr int kDqTileFloats = kWarpRows * kDqTileColumns;

// What a lane adds in one instruction.
#if __CUDA_ARCH__ >= 900
using DqAtomic = float4;
#else
using DqAtomic = float;
#endif
inline constexpr int kAtomicFloats = sizeof(DqAtomic) / 4;

// Of a lane's value, within a tile.
SOFTFUSE_INLINE constexpr unsigned dq_offset(unsigned lane, unsigned value) {
  return (value / kAtomicFloats * ptx::kWarpThreads + lane) * kAtomicFloats + value % kAtomicFloats;
}

}  // namespace softfuse::backward::sm80
