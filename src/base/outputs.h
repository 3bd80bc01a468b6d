// The outputs of a call, each of which must have memory of its own.
#pragma once

#include <optional>
#include <utility>
#include <variant>
#include <vector>

#include "base/argument.h"

namespace softfuse {

// It points to the tensor, or is null for one that was not given.
struct NamedTensor {
  NamedTensor(const char* own_name, const Tensor* given) : name(own_name), tensor(given) {}
  NamedTensor(const char* own_name, const Tensor& given) : NamedTensor(own_name, &given) {}
  NamedTensor(const char* own_name, const std::optional<Tensor>& given)
      : NamedTensor(own_name, given ? &*given : nullptr) {}

  const char* name;
  const Tensor* tensor;
};
using NamedTensors = std::vector<NamedTensor>;

// Null for a number.
template <class Number>
const Tensor* tensor_of(const std::optional<std::variant<Number, Tensor>>& argument) {
  return argument ? std::get_if<Tensor>(&*argument) : nullptr;
}

inline void check_apart(const Argument& output, const NamedTensors& others) {
  for (const auto& [name, tensor] : others) {
    if (tensor != nullptr) output.is_apart_from(name, *tensor);
  }
}

class Outputs {
 public:
  // Outputs must lie on the device of the first input, which is not optional.
  explicit Outputs(NamedTensors inputs) : others_(std::move(inputs)) {}

  void read(const NamedTensors& more) { others_.insert(others_.end(), more.begin(), more.end()); }

  Argument write(const char* name, const Tensor& tensor) {
    const Argument output(name, tensor);
    check_apart(output.is_writable(), others_);
    others_.emplace_back(name, tensor);
    return output;
  }

  const Tensor& write(const char* name, const Tensor& tensor, DType dtype, const Dims& shape,
                      const char* axes) {
    const auto& [first_name, first] = others_.front();
    Argument(name, tensor).has_type({dtype}).is_beside({first_name, *first}).has_shape(shape, axes);
    write(name, tensor);
    return tensor;
  }

  Argument write_gradient(const char* name, const Tensor& gradient, const Tensor& input) {
    return {name, write(name, gradient, input.dtype, input.shape, "its input's")};
  }

 private:
  NamedTensors others_;
};

}  // namespace softfuse
