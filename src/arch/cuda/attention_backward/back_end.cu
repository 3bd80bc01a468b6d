#include "arch/cuda/attention_backward/back_end.h"
#include "arch/cuda/team.cuh"

namespace softfuse::backward {
namespace {

// It is over so soon that the next kernel should start before it does.
__global__ void clear_regions(const __grid_constant__ cuda::Items<ClearRegions> items) {
  ptx::launch_dependents();
  ptx::griddepcontrol_wait();
  cuda::for_each_item(items.count * cuda::RowTeam::kLanes, [&](int64_t thread) {
    items.kernel.run(cuda::RowTeam{}, thread / cuda::RowTeam::kLanes);
  });
}

void launch(const ClearRegions& kernel, int64_t items, void* stream) {
  cuda::launch<clear_regions>(cuda::Launch::over(items * cuda::RowTeam::kLanes, stream, true),
                              cuda::Items<ClearRegions>{kernel, items});
}

void launch(const auto& kernel, int64_t items, void* stream) {
  cuda::launch_aux_kernel<cuda::RowTeam>(kernel, items, stream);
}

}  // namespace

Scaling GpuBackEnd::scaling() const {
  if (dtype_ == DType::kFloat32) return {1, kModerateScore};
  // Up to here, a whole lse costs P less than a quarter of float16's rounding.
  constexpr float kLargestWholeLse = 256;
  return {kLog2E, kLargestWholeLse, dtype_ == DType::kFloat16};
}

void GpuBackEnd::run(const AuxKernel& kernel, int64_t items) const {
  std::visit([&](const auto& chosen) { launch(chosen, items, context_.stream); }, kernel);
}

}  // namespace softfuse::backward
