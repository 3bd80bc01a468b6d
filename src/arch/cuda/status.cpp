#include "arch/cuda/status.h"

#include "base/errors.h"

namespace softfuse::cuda {

void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  // Or CUB would take it for its own in a later call.
  cudaGetLastError();
  if (status == cudaErrorMemoryAllocation) fail("CUDA out of memory. It could not ", action);
  if (status == cudaErrorInsufficientDriver || status == cudaErrorUnsupportedPtxVersion) {
    fail("the NVIDIA driver is missing or too old; this build needs one for CUDA ",
         CUDART_VERSION / 1000, '.', CUDART_VERSION % 1000 / 10, " or later");
  }
  fail("CUDA could not ", action, ": ", cudaGetErrorString(status));
}

}  // namespace softfuse::cuda
