// The memory of one run of a test, on the CPU or on the emulated GPU.
#pragma once

#include <cstddef>
#include <deque>
#include <random>
#include <string>
#include <vector>

#include "softfuse/context.h"
#include "softfuse/tensor.h"

namespace softfuse::emulator {

// The same calls give the same values on either device. Each tensor lies between poisoned margins,
// so a read past its ends brings NaN, and a write there fails the test.
class Tensors {
 public:
  struct Output {
    std::string name;
    Tensor tensor;
    float slack;  // Multiplies the tolerance
  };

  explicit Tensors(Device device) : device_(device) {}
  ~Tensors();
  Tensors(const Tensors&) = delete;
  Tensors& operator=(const Tensors&) = delete;

  bool are_on_gpu() const { return device_.kind == Device::Kind::kCuda; }

  Tensor poisoned(DType dtype, const Dims& shape);
  Tensor normal(DType dtype, const Dims& shape, float deviation = 1);
  // float32, from 1/4 to 2. Products with them are exact in any type.
  Tensor powers_of_two(const Dims& shape);
  Tensor indices(const std::vector<int>& values);
  Context workspace(size_t bytes);

  // Poisoned, and listed in `outputs`.
  Tensor output(const std::string& name, DType dtype, const Dims& shape, float slack = 1);
  Tensor output_like(const std::string& name, const Tensor& other, float slack = 1) {
    return output(name, other.dtype, other.shape, slack);
  }
  const std::vector<Output>& outputs() const { return outputs_; }

 private:
  Device device_;
  std::mt19937 random_;
  std::deque<std::vector<std::byte>> allocations_;
  std::vector<Output> outputs_;
};

// Of a contiguous tensor.
std::vector<float> values_of(const Tensor& tensor);

}  // namespace softfuse::emulator
