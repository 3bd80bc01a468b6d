#include "arch/cuda/team.cuh"
#include "arch/cuda/vocab/back_end.h"

namespace softfuse::loss {

void GpuBackEnd::run(const Step& step, int items, int /*item_values*/) const {
  std::visit([&](const auto& chosen) { cuda::launch_step(chosen, items, stream_); }, step);
}

}  // namespace softfuse::loss
