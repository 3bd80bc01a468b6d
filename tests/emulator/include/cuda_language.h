// What nvcc gives a .cu file before its first line. The build includes this in the same way.
#pragma once

#include <math.h>

// These spell an attribute __noinline__, so they come before that is a macro.
#include <memory>
#include <string>

#include "cuda_intrinsics.h"
#include "machine/cta.h"
#include "machine/memory.h"

#define __host__
#define __device__
#define __global__
#define __grid_constant__
#define __forceinline__ inline
#define __noinline__
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
// For `extern __shared__`, see dynamic_shared.h.
#define __shared__ SOFTFUSE_STATIC_SHARED

inline const auto& blockDim = softfuse::emulator::special_registers.ntid;
inline const auto& blockIdx = softfuse::emulator::special_registers.ctaid;
inline const auto& gridDim = softfuse::emulator::special_registers.nctaid;

// Code that is written for both sides takes the device's. Only the conversions of element.h take
// the host's, since theirs is inline PTX. The system's headers must not see __CUDACC__.
#define __CUDA_ARCH__ 800
#define __CUDACC__
#include "base/portable.h"
#undef __CUDACC__
#undef __CUDA_ARCH__
#include "base/element.h"

#define SOFTFUSE_DEVICE inline
#include "warp_intrinsics.h"
