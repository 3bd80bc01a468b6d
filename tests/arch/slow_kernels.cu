// Kernels that compile, and that the build must refuse all the same.
#include "arch/sm90/ptx/wgmma.cuh"

using namespace softfuse;

#if defined(SERIALISED_WGMMA)
__global__ void touches_a_running_gemm(float* out) {
  const ptx::MatrixDescriptor tile(0, 1024);
  float sums[32] = {};
  ptx::wgmma_fence();
  for (int step = 0; step < 2; ++step) {
    ptx::Wgmma<BFloat16, 64, false>::issue(sums, tile, tile, true);
    sums[0] *= out[step];
  }
  ptx::wgmma_commit();
  ptx::wgmma_wait<0>();
  for (int i = 0; i < 32; ++i) out[i] = sums[i];
}
#elif defined(IGNORED_SETMAXNREG)
__global__ void has_no_launch_bounds() { ptx::setmaxnreg_dec<40>(); }
#else
__global__ __launch_bounds__(1024, 2) void holds_too_much(volatile float* out) {
  float held[64];
#pragma unroll
  for (int i = 0; i < 64; ++i) held[i] = out[i];
#pragma unroll
  for (int i = 0; i < 64; ++i) out[i] = held[63 - i];
}
#endif
