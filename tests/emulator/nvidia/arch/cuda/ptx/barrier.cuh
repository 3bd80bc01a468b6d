// Emulates the header of this name under src/.
#pragma once

#include "arch/cuda/ptx/warp.cuh"
#include "machine/cta.h"

namespace softfuse::ptx {

template <int kThreads>
void bar_sync(int barrier) {
  emulator::barrier_sync(barrier, kThreads);
}

template <int kThreads>
void bar_arrive(int barrier) {
  emulator::barrier_arrive(barrier, kThreads);
}

// Kernels never overlap.
inline void launch_dependents() {}
inline void griddepcontrol_wait() {}

}  // namespace softfuse::ptx
