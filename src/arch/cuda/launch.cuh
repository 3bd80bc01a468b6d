// The one way to launch a kernel.
#pragma once

#include <cuda_runtime.h>

#include "arch/cuda/current_context.h"
#include "arch/cuda/grid.cuh"
#include "arch/cuda/status.h"

namespace softfuse::cuda {

// Before a launch with more than 48 KiB. The setting lasts and is slow to make, so each thread
// remembers the context in which it last made it for this kernel. It allows all there is.
template <auto kKernel>
void allow_shared_bytes() {
  thread_local uint64_t allowed_context = UINT64_MAX;
  const uint64_t context = current_context_id();
  if (context == allowed_context) return;
  int device = 0;
  check(cudaGetDevice(&device), "read the current device");
  int bytes = 0;
  check(cudaDeviceGetAttribute(&bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, device),
        "query the device");
  check(cudaFuncSetAttribute(kKernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes),
        "reserve shared memory");
  allowed_context = context;
}

// Returns `use(config)`.
template <auto kKernel>
cudaError_t with_config(const Launch& shape, auto use) {
  if (shape.shared_bytes > 0) allow_shared_bytes<kKernel>();
  cudaLaunchAttribute attributes[2] = {};
  unsigned count = 0;
  if (shape.uses_pdl && !SmLimit::is_set() && supports_pdl()) {
    attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[count++].val.programmaticStreamSerializationAllowed = 1;
  }
  if (shape.cluster_size > 0) {
    attributes[count].id = cudaLaunchAttributeClusterDimension;
    attributes[count++].val.clusterDim = {static_cast<unsigned>(shape.cluster_size), 1, 1};
  }
  const cudaLaunchConfig_t config{dim3(shape.ctas),
                                  dim3(shape.threads),
                                  static_cast<size_t>(shape.shared_bytes),
                                  static_cast<cudaStream_t>(shape.stream),
                                  attributes,
                                  count};
  return use(&config);
}

template <auto kKernel>
void launch(const Launch& shape, const auto& params) {
  const auto start = [&](auto* config) { return cudaLaunchKernelEx(config, kKernel, params); };
  check(with_config<kKernel>(shape, start), "launch a kernel");
}

}  // namespace softfuse::cuda
