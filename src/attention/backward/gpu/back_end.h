// What all kinds of tiles on a GPU have in common.
#pragma once

#include <optional>

#include "attention/backward/back_end.h"
#include "cuda/device.h"

namespace softfuse::backward {

class GpuBackEnd : public BackEnd {
 public:
  GpuBackEnd(const AttentionProblem& problem, Device device, void* stream)
      : guard_(device.index), is_float_(problem.q.dtype == DType::kFloat32), stream_(stream) {}

  float lse_unit() const override { return is_float_ ? 1 : kLog2E; }
  void clear(std::byte* bytes, size_t count) const override;
  void run(const Step& step, int64_t items) const override;

 protected:
  cuda::DeviceGuard guard_;
  bool is_float_;
  void* stream_;
};

// Hopper's two kinds. The first is null if no fused kernel serves the problem.
std::unique_ptr<BackEnd> make_fused_back_end(const AttentionProblem& problem, Device device,
                                             int multiprocessors, void* stream);
std::unique_ptr<BackEnd> make_wide_back_end(const AttentionProblem& problem, Device device,
                                            void* stream);

}  // namespace softfuse::backward
