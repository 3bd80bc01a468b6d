#include "attention/backward/gpu/back_end.h"
#include "cuda/team.cuh"

namespace softfuse::backward {

void GpuBackEnd::run(const Step& step, int64_t items) const {
  std::visit([&](const auto& chosen) { cuda::launch_step<cuda::RowTeam>(chosen, items, stream_); },
             step);
}

std::unique_ptr<BackEnd> make_sm90_back_end(const AttentionProblem& problem, Device device,
                                            int multiprocessors, void* stream) {
  auto fused = make_fused_back_end(problem, device, multiprocessors, stream);
  return fused ? std::move(fused) : make_wide_back_end(problem, device, stream);
}

}  // namespace softfuse::backward
