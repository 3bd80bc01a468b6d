// A warp's identity.
#pragma once

#include "arch/cdna/warps.cuh"

namespace softfuse::ptx {

inline constexpr int kWarpThreads = 32;
inline constexpr uint32_t kAllLanes = 0xFFFFFFFF;

SOFTFUSE_DEVICE int lane() { return cdna::warp_lane(); }
SOFTFUSE_DEVICE int warp() { return cdna::first_thread_of_warp() / kWarpThreads; }

// Memory accesses are merged among neighbouring lanes of the wave.
SOFTFUSE_DEVICE unsigned copying_thread() {
  return cdna::first_thread_of_warp() + cdna::wave_lane() / 16 * 8 + cdna::wave_lane() % 8;
}

using amdgcn::opaque;

SOFTFUSE_DEVICE uint32_t shared_address(const void* pointer) {
  return amdgcn::lds_address(pointer);
}

// Only Hopper's kernels instantiate the code that names it.
void ldmatrix(auto* registers, uint32_t row_address) = delete;

}  // namespace softfuse::ptx
