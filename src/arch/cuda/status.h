// Turns the CUDA runtime's errors into exceptions.
#pragma once

#include <cuda_runtime_api.h>

namespace softfuse::cuda {

void check(cudaError_t status, const char* action);

}  // namespace softfuse::cuda
