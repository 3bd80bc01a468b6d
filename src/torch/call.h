// One call of a PyTorch operator: its arguments as views, its results, and where it runs.
#pragma once

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/tensor.h>

#include <cstddef>
#include <optional>
#include <string>
#include <vector>

#include "api/for_binding.h"

namespace softfuse::binding {

using TorchTensor = torch::stable::Tensor;

// Of a tensor with four axes, as the caller holds it: `[B, S, heads, D]` or `[B, heads, S, D]`.
enum class Axes : bool { kTokensFirst, kHeadsFirst };

// If there can be no view, an empty `complaint` is given the reason.
Tensor view_of(const TorchTensor& tensor, const char* name, std::string& complaint);

// The caller's view of ours, and ours of the caller's.
Tensor reordered(Tensor tensor, Axes axes);

// One of the `parts` tensors that `stacked` holds on its third axis from the end. If it has no such
// axis, the result has no axes at all, which every check refuses.
Tensor part_of(const Tensor& stacked, int part, int parts);

// The package raises torch.OutOfMemoryError for these. They hold PyTorch's own words, which
// batch-size finders look for.
inline constexpr const char* kNoGpuMemory = "softfuse: CUDA out of memory.";
inline constexpr const char* kNoCpuMemory = "softfuse: DefaultCPUAllocator: can't allocate memory.";

class Call {
 public:
  explicit Call(StableIValue* stack) : results_(stack) { pending_results_.reserve(8); }

  // Allocates the next result, which goes back to PyTorch in `finish`.
  Tensor add_result(const Dims& shape, DType dtype, Device device);
  // With the shape of `like`, but for its last axis, and bfloat16 for FP8. With heads first, its
  // axes lie in memory in the same order too, as those of PyTorch's attention do.
  Tensor add_result_like(const Tensor& like, int64_t head_dim, Axes axes = Axes::kTokensFirst);

  // For one that is not wanted Python sees None, as it does from PyTorch's own operators.
  std::optional<Tensor> add_none();
  std::optional<Tensor> add_optional_lse(bool is_wanted, const Tensor& q);

  // With scratch, and with PyTorch's current stream or its threads.
  Context context(Device device, size_t scratch_bytes = 0);
  // Gives a call that context, and the outputs that `add_results()` returns.
  auto provider(const Device& device, const auto& add_results) {
    return [&](size_t scratch_bytes, Context& own) {
      auto outputs = add_results();
      own = context(device, scratch_bytes);
      return outputs;
    };
  }

  void finish() {
    for (const TorchTensor& result : pending_results_) give(result);
  }

  // For results that are not tensors.
  void give(const auto& result) { *results_++ = torch::stable::detail::from(result); }
  void give(const Explanation& explanation);

 private:
  StableIValue* results_;
  std::optional<TorchTensor> scratch_;
  std::vector<TorchTensor> pending_results_;
};

// `like` is a checked q or out.
inline Dims lse_shape(const Tensor& like) {
  const Dims& shape = like.shape;
  return shape.rank() == 4 ? Dims{shape[0], shape[2], shape[1]} : Dims{shape[1], shape[0]};
}

inline Tensor add_like(Call& call, const Tensor& like) {
  return call.add_result(like.shape, like.dtype, like.device);
}

// One that is not wanted is empty.
inline std::optional<Tensor> add_lse_if(bool is_wanted, Call& call, const Tensor& q) {
  const Tensor lse = call.add_result(is_wanted ? lse_shape(q) : Dims{0}, DType::kFloat32, q.device);
  return is_wanted ? std::optional(lse) : std::nullopt;
}

}  // namespace softfuse::binding
