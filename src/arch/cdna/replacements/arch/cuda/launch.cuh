// The one way to launch a kernel.
#pragma once

#include "arch/cdna/launch.h"
#include "arch/cuda/grid.cuh"

namespace softfuse::cuda {

template <auto kKernel>
void launch(const Launch& shape, const auto& params) {
  cdna::launch_kernel(reinterpret_cast<const void*>(kKernel), &params,
                      {shape.ctas, shape.threads, shape.shared_bytes}, shape.stream);
}

}  // namespace softfuse::cuda
