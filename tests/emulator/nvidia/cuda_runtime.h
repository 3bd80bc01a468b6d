// The calls that src/arch/cuda/launch.cuh makes.
#pragma once

#include <set>

#include "cuda_runtime_api.h"
#include "machine/cta.h"
#include "machine/gpu.h"

namespace softfuse::emulator {

inline constexpr size_t kSharedBytesWithoutOptIn = 48 << 10;
inline std::set<void*> opted_in_kernels;

}  // namespace softfuse::emulator

inline cudaError_t cudaGetDevice(int* device) {
  *device = 0;
  return cudaSuccess;
}

inline cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr, int /*device*/) {
  *value = softfuse::emulator::gpu_hardware().shared.cta_bytes;
  return cudaSuccess;
}

template <class Params>
cudaError_t cudaFuncSetAttribute(void (*kernel)(Params), cudaFuncAttribute, int /*bytes*/) {
  softfuse::emulator::opted_in_kernels.insert(reinterpret_cast<void*>(kernel));
  return cudaSuccess;
}

template <class Params>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Params),
                               const Params& params) {
  using namespace softfuse::emulator;
  if (config->numAttrs > 0) throw Fault("launch attributes are not emulated");
  if (config->dynamicSmemBytes > kSharedBytesWithoutOptIn &&
      !opted_in_kernels.contains(reinterpret_cast<void*>(kernel))) {
    throw Fault("a launch with over 48 KiB of shared memory has not opted in");
  }
  launch_grid({static_cast<int>(config->gridDim.x), static_cast<int>(config->blockDim.x),
               static_cast<int>(config->dynamicSmemBytes)},
              [&] { kernel(params); });
  return cudaSuccess;
}
