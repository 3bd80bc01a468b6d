#include "arch/cuda/attention_backward/back_end.h"
#include "arch/cuda/team.cuh"

namespace softfuse::backward {

Scaling GpuBackEnd::scaling() const {
  if (dtype_ == DType::kFloat32) return {1, kModerateScore};
  // Up to here, a whole lse costs P less than a quarter of float16's rounding.
  constexpr float kLargestWholeLse = 256;
  return {kLog2E, kLargestWholeLse, dtype_ == DType::kFloat16};
}

void GpuBackEnd::run(const AuxKernel& kernel, int64_t items) const {
  const auto launch = [&](const auto& chosen) {
    cuda::launch_aux_kernel<cuda::RowTeam>(chosen, items, context_.stream);
  };
  std::visit(launch, kernel);
}

}  // namespace softfuse::backward
