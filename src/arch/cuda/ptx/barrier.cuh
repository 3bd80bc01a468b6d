// Named barriers, and programmatic dependent launch.
#pragma once

#include <cstdint>

#include "arch/cuda/ptx/warp.cuh"

namespace softfuse::ptx {

// Named barriers; number 0 belongs to __syncthreads.
template <int kThreads>
SOFTFUSE_DEVICE void bar_sync(int barrier) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "n"(kThreads) : "memory");
}

template <int kThreads>
SOFTFUSE_DEVICE void bar_arrive(int barrier) {
  asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "n"(kThreads) : "memory");
}

// Before Hopper, kernels never overlap.
SOFTFUSE_DEVICE void launch_dependents() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

SOFTFUSE_DEVICE void griddepcontrol_wait() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

}  // namespace softfuse::ptx
