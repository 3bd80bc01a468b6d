// There are no named barriers, and kernels never overlap.
#pragma once

#include "arch/cuda/ptx/warp.cuh"

namespace softfuse::ptx {

template <int kThreads>
void bar_sync(int barrier) = delete;
template <int kThreads>
void bar_arrive(int barrier) = delete;

SOFTFUSE_DEVICE void launch_dependents() {}
SOFTFUSE_DEVICE void griddepcontrol_wait() {}

}  // namespace softfuse::ptx
