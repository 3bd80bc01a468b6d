// The outputs of a call, each of which must have memory of its own.
#pragma once

#include <optional>
#include <utility>
#include <vector>

#include "base/argument.h"

namespace softfuse {

class Outputs {
 public:
  using Named = std::pair<const char*, std::optional<Tensor>>;

  // Outputs must lie on the device of the first input, which is not optional.
  explicit Outputs(std::vector<Named> inputs) : others_(std::move(inputs)) {}

  void read(const char* name, const std::optional<Tensor>& tensor) {
    others_.emplace_back(name, tensor);
  }

  const Tensor& write(const char* name, const Tensor& tensor, DType dtype, const Dims& shape,
                      const char* axes) {
    const Argument output(name, tensor);
    const auto& [first_name, first] = others_.front();
    output.has_type({dtype})
        .is_beside({first_name, first.value()})
        .has_shape(shape, axes)
        .is_writable();
    for (const auto& [other_name, other] : others_) output.is_apart_from(other_name, other);
    read(name, tensor);
    return tensor;
  }

  Argument write_gradient(const char* name, const Tensor& gradient, const Tensor& input) {
    return {name, write(name, gradient, input.dtype, input.shape, "its input's")};
  }

 private:
  std::vector<Named> others_;
};

}  // namespace softfuse
