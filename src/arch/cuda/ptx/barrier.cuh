// Waiting for other warps, and for the previous kernel.
#pragma once

#include <cstdint>

#include "arch/cuda/ptx/warp.cuh"

namespace softfuse::hw {

// Named barriers; number 0 belongs to __syncthreads.
template <int kThreads>
SOFTFUSE_DEVICE void sync_at(int barrier) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "n"(kThreads) : "memory");
}

template <int kThreads>
SOFTFUSE_DEVICE void arrive_at(int barrier) {
  asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "n"(kThreads) : "memory");
}

// Before Hopper, kernels never overlap.
SOFTFUSE_DEVICE void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

SOFTFUSE_DEVICE void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

}  // namespace softfuse::hw
