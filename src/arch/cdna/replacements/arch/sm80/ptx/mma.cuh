// arch/sm80/tile/gemm.cuh is replaced too, so no mma.sync is needed.
#pragma once

#include "arch/cuda/ptx/warp.cuh"

namespace softfuse::ptx {

SOFTFUSE_DEVICE uint32_t multiply_halves(uint32_t a, uint32_t b) {
  return amdgcn::pk_mul_f16(a, b);
}

}  // namespace softfuse::ptx
