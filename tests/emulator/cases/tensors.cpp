#include "cases/tensors.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cstring>

#include "base/element.h"
#include "machine/memory.h"

namespace softfuse::emulator {
namespace {

constexpr int kMarginBytes = 2048;

int64_t count_elements(const Dims& shape) {
  int64_t count = 1;
  for (const int64_t size : shape) count *= size;
  return count;
}

}  // namespace

Tensors::~Tensors() {
  for (const auto& bytes : allocations_) {
    EXPECT_EQ(std::count(bytes.begin(), bytes.begin() + kMarginBytes, kPoison) +
                  std::count(bytes.end() - kMarginBytes, bytes.end(), kPoison),
              2 * kMarginBytes)
        << "a write outside a tensor of " << std::ssize(bytes) - 2L * kMarginBytes << " bytes";
  }
}

Tensor Tensors::poisoned(DType dtype, const Dims& shape) {
  auto& bytes = allocations_.emplace_back(
      count_elements(shape) * size_of(dtype) + 2L * kMarginBytes, kPoison);
  return Tensor::contiguous(bytes.data() + kMarginBytes, dtype, shape, device_);
}

Tensor Tensors::normal(DType dtype, const Dims& shape, float deviation) {
  const Tensor tensor = poisoned(dtype, shape);
  std::normal_distribution<float> distribution(0, deviation);
  with_stored_type(dtype, [&]<class Element>(Element) {
    std::generate_n(static_cast<Element*>(tensor.data), count_elements(shape),
                    [&] { return Element(distribution(random_)); });
  });
  return tensor;
}

Tensor Tensors::powers_of_two(const Dims& shape) {
  const Tensor tensor = poisoned(DType::kFloat32, shape);
  std::generate_n(static_cast<float*>(tensor.data), values_of(tensor).size(),
                  [&] { return static_cast<float>(1U << random_() % 4) / 4; });
  return tensor;
}

Tensor Tensors::indices(const std::vector<int>& values) {
  const Tensor tensor = poisoned(DType::kInt32, {std::ssize(values)});
  std::ranges::copy(values, static_cast<int*>(tensor.data));
  return tensor;
}

Context Tensors::workspace(size_t bytes) {
  return {.workspace = poisoned(DType::kUInt8, {static_cast<int64_t>(bytes)}).data,
          .workspace_bytes = bytes,
          .threads = 1};
}

Tensor Tensors::output(const std::string& name, DType dtype, const Dims& shape, float slack) {
  outputs_.push_back({name, poisoned(dtype, shape), slack});
  return outputs_.back().tensor;
}

std::vector<float> values_of(const Tensor& tensor) {
  std::vector<float> values(count_elements(tensor.shape));
  const auto widen = [&]<class Element>(Element) {
    const auto* const elements = static_cast<const Element*>(tensor.data);
    for (size_t i = 0; i < values.size(); ++i) values[i] = static_cast<float>(elements[i]);
  };
  tensor.dtype == DType::kInt64 ? widen(int64_t{}) : with_stored_type(tensor.dtype, widen);
  return values;
}

}  // namespace softfuse::emulator
