// The CUDA driver's functions. They are looked up through the runtime, so that the library loads on
// a machine without a driver.
#pragma once

#include <cudaTypedefs.h>

#include "arch/cuda/status.h"
#include "base/errors.h"

namespace softfuse::cuda {

template <class Function>
Function find_in_driver(const char* name) {
  void* function = nullptr;
  check(cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault),
        "find a function of its driver");
  return reinterpret_cast<Function>(function);
}

inline void check(CUresult status, const char* action) {
  if (status != CUDA_SUCCESS) fail("CUDA could not ", action, ": driver error ", status);
}

}  // namespace softfuse::cuda
