#include "arch/cuda/team.cuh"
#include "arch/cuda/vocab/back_end.h"

namespace softfuse::vocab {

void GpuBackEnd::run(const AuxKernel& kernel, int items, int /*item_values*/) const {
  std::visit([&](const auto& chosen) { cuda::launch_aux_kernel(chosen, items, context_.stream); },
             kernel);
}

}  // namespace softfuse::vocab
