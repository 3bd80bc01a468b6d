#include "cuda/team.cuh"
#include "loss/sm90/kernels.h"

namespace softfuse::loss::sm90 {

void launch(const Step& step, int items, void* stream) {
  std::visit([&](const auto& chosen) { cuda::launch_step(chosen, items, stream); }, step);
}

}  // namespace softfuse::loss::sm90
