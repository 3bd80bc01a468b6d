// One call of a PyTorch operator: its arguments as views, its results, and where it runs.
#pragma once

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/tensor.h>

#include <cstddef>
#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

#include "softfuse/softfuse.h"

namespace softfuse::binding {

using TorchTensor = torch::stable::Tensor;

// Of a tensor with four axes, as the caller holds it: `[B, S, heads, D]` or `[B, heads, S, D]`.
enum class Axes : bool { kTokensFirst, kHeadsFirst };

// The caller's view of ours, and ours of the caller's.
Tensor reordered(Tensor tensor, Axes axes);

// One of the `parts` tensors that `joined` holds on its third axis from the end. If it has no such
// axis, the result has no axes at all, which every check refuses.
Tensor part_of(const Tensor& joined, int part, int parts);

// The package raises torch.OutOfMemoryError for these. They hold PyTorch's own words, which
// batch-size finders look for.
inline constexpr const char* kNoGpuMemory = "softfuse: CUDA out of memory.";
inline constexpr const char* kNoCpuMemory = "softfuse: DefaultCPUAllocator: can't allocate memory.";

class Call {
 public:
  explicit Call(StableIValue* stack) : next_(stack), results_(stack) { kept_alive_.reserve(8); }

  // These take the arguments in the order of the schema. None throws, since arguments that are
  // never taken would leak; `check_arguments` does so afterwards.
  template <class T>
  T take() {
    return torch::stable::detail::to<T>(*next_++);
  }
  template <class Enum>
  std::optional<Enum> take_choice() {
    const auto number = take<std::optional<int64_t>>();
    return number ? std::optional(static_cast<Enum>(*number)) : std::nullopt;
  }
  Tensor take_tensor(const char* name) { return view(name, take<TorchTensor>()); }
  std::optional<Tensor> take_optional_tensor(const char* name);
  void check_arguments() const;

  // Allocates the next result, which goes back to PyTorch when `run` has succeeded.
  Tensor add_result(const Dims& shape, DType dtype, Device device);
  // With the shape of `like`, but for its last axis. With heads first, its axes lie in memory in
  // the same order too, as those of PyTorch's attention do.
  Tensor add_result_like(const Tensor& like, int64_t columns, Axes axes = Axes::kTokensFirst);

  // Python sees None, as for an unwanted result of PyTorch's own operators.
  void add_undefined_result() { pending_results_.emplace_back(); }

  // For a last result that is a `Tensor?`. Unwanted, it is None.
  std::optional<Tensor> add_optional_result(bool is_wanted, const Dims& shape, DType dtype,
                                            Device device);

  // Calls `work(context)` with scratch, and with PyTorch's current stream or its threads.
  template <class Work>
  void run(Device device, size_t scratch_bytes, Work work) {
    work(context(device, scratch_bytes));
    for (const TorchTensor& result : pending_results_) give(result);
    if (has_optional_result_) give(optional_result_);
  }

  // For results that are not tensors.
  template <class T>
  void give(const T& result) {
    *results_++ = torch::stable::detail::from(result);
  }
  void give(const Explanation& explanation);

 private:
  Tensor view(const char* name, const TorchTensor& tensor);
  Context context(Device device, size_t scratch_bytes);

  StableIValue* next_;
  StableIValue* results_;
  std::vector<TorchTensor> kept_alive_;
  std::vector<TorchTensor> pending_results_;
  std::optional<TorchTensor> optional_result_;
  bool has_optional_result_ = false;
  std::string complaint_;
};

// Registers an operator for CPU and CUDA tensors, for as long as it lives.
class Operator {
 public:
  using Kernel = void (*)(StableIValue*, uint64_t, uint64_t);

  Operator(const std::string& name, const std::string& signature, Kernel kernel);

 private:
  torch::stable::detail::StableLibrary schema_;
  torch::stable::detail::StableLibrary cpu_;
  torch::stable::detail::StableLibrary cuda_;
};

template <void (*kBody)(Call&)>
void boxed(StableIValue* stack, uint64_t /*arguments*/, uint64_t /*results*/) {
  Call call(stack);
  try {
    kBody(call);
  } catch (const std::invalid_argument& error) {
    // Newer versions of PyTorch drop an exception's type, so the package goes by this prefix.
    throw std::runtime_error(std::string("invalid argument: ") + error.what());
  } catch (const std::bad_alloc&) {
    throw std::runtime_error(kNoCpuMemory);
  }
}

template <auto kTakeInputs>
void describe(Call& call) {
  const auto inputs = kTakeInputs(call);
  call.check_arguments();
  call.give(explain(inputs));
}

// The results of `describe`.
inline constexpr const char* kExplanationSchema =
    "(str backend, str kernel, int workspace_bytes, str reason)";

}  // namespace softfuse::binding
