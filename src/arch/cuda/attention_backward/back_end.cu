#include "arch/cuda/attention_backward/back_end.h"
#include "arch/cuda/team.cuh"

namespace softfuse::backward {
namespace {

// An item is one machine word. Unlike a memset, it overlaps the launches around it.
struct ClearWords {
  SOFTFUSE_INLINE void run(int64_t item) const { words[item] = 0; }

  uint64_t* words;
};

}  // namespace

Scaling GpuBackEnd::scaling() const {
  if (dtype_ == DType::kFloat32) return {1, kModerateScore};
  // Up to here, a whole lse costs P less than a quarter of float16's rounding.
  constexpr float kLargestWholeLse = 256;
  return {kLog2E, kLargestWholeLse, dtype_ == DType::kFloat16};
}

void GpuBackEnd::clear(void* bytes, size_t count) const {
  cuda::launch_aux_kernel(ClearWords{static_cast<uint64_t*>(bytes)},
                          static_cast<int64_t>(count / sizeof(uint64_t)), context_.stream);
}

void GpuBackEnd::run(const AuxKernel& kernel, int64_t items) const {
  std::visit(
      [&](const auto& chosen) {
        cuda::launch_aux_kernel<cuda::RowTeam>(chosen, items, context_.stream);
      },
      kernel);
}

}  // namespace softfuse::backward
