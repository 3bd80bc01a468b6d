#include "arch/cuda/launch.cuh"
#include "ops/kv_cache/uniform_step.h"

namespace softfuse {
namespace {

__global__ void step_indices_kernel(const __grid_constant__ StepIndices indices) {
  cuda::for_each_item(indices.items(), [&](int64_t item) { indices.write(item); });
}

}  // namespace

void write_indices_on_gpu(const StepIndices& indices, void* stream) {
  cuda::launch(step_indices_kernel, cuda::Launch::over(indices.items(), stream), indices);
}

}  // namespace softfuse
