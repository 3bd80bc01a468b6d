#pragma once

#include <cuda_runtime_api.h>

#include "core/errors.h"

namespace softfuse::cuda {

inline void check(cudaError_t status, const char* action) {
  if (status != cudaSuccess) fail("CUDA could not ", action, ": ", cudaGetErrorString(status));
}

}  // namespace softfuse::cuda
