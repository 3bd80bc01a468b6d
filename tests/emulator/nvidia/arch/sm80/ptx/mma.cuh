// Emulates the header of this name under src/.
#pragma once

#include <cstdint>

#include "arch/cuda/ptx/numbers.cuh"
#include "nvidia/warp.h"

namespace softfuse::ptx {

inline constexpr int kMmaDepthBytes = 32;

using emulator::mma_sync;

// mul.f16x2. Float32 holds the products exactly, so they are rounded once.
inline uint32_t multiply_halves(uint32_t a, uint32_t b) {
  return pack<Float16>(unpack<Float16>(a, 0) * unpack<Float16>(b, 0),
                       unpack<Float16>(a, 1) * unpack<Float16>(b, 1));
}

}  // namespace softfuse::ptx
