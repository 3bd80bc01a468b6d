// What the two kinds of tiles on Hopper have in common.
#pragma once

#include <optional>

#include "attention/backward/back_end.h"
#include "attention/backward/sm90/operands.h"
#include "cuda/device.h"

namespace softfuse::backward {

class Sm90BackEnd : public BackEnd {
 public:
  Sm90BackEnd(const AttentionProblem& problem, Device device, void* stream)
      : guard_(device.index), is_float_(problem.q.dtype == DType::kFloat32), stream_(stream) {}

  float lse_unit() const override { return is_float_ ? 1 : kLog2E; }
  void clear(std::byte* bytes, size_t count) const override { cuda::clear(bytes, count, stream_); }
  void run(const Step& step, int64_t items) const override;

 protected:
  cuda::DeviceGuard guard_;
  bool is_float_;
  void* stream_;
};

// Null if no fused kernel serves the problem.
std::unique_ptr<BackEnd> make_fused_back_end(const AttentionProblem& problem, Device device,
                                             int multiprocessors, void* stream);
std::unique_ptr<BackEnd> make_wide_back_end(const AttentionProblem& problem, Device device,
                                            void* stream);

}  // namespace softfuse::backward
