// A tensor with its name, and the checks that turn it into a view.
#pragma once

#include <array>
#include <cstdint>
#include <initializer_list>
#include <optional>

#include "base/view.h"
#include "softfuse/tensor.h"

namespace softfuse {

inline constexpr int64_t kMaxTokens = INT32_MAX;
inline constexpr int64_t kMaxHeadDim = 1024;

inline constexpr std::initializer_list<DType> kOperandTypes = {DType::kBFloat16, DType::kFloat16,
                                                               DType::kFloat32};
inline constexpr std::initializer_list<DType> kFloatTypes = {DType::kBFloat16, DType::kFloat16,
                                                             DType::kFloat32, DType::kFloat64};
inline constexpr std::initializer_list<DType> kIndexTypes = {DType::kInt32, DType::kInt64};

// For a bound, where anything past the limit means the same.
inline int saturate(int64_t count) { return static_cast<int>(min(count, kMaxTokens)); }

class Argument {
 public:
  // Checks that the tensor describes memory at all.
  Argument(const char* name, const Tensor& tensor);

  const char* name() const { return name_; }
  const Tensor* operator->() const { return tensor_; }
  int rank() const { return tensor_->shape.rank(); }
  bool is_empty() const;

  const Argument& has_type(std::initializer_list<DType> allowed) const;
  const Argument& has_type_of(const Argument& other) const;
  const Argument& is_beside(const Argument& other) const;
  // `axes` names them for the message, as in "[B, Sk, Hkv, D]".
  const Argument& has_rank(int expected, const char* axes) const;
  const Argument& has_shape(const Dims& expected, const char* axes) const;
  const Argument& broadcasts_to(const Dims& target, const char* axes) const;
  // The size of an axis that kernels index with 32 bits.
  int count(int axis, const char* unit, int64_t least = 0, int64_t most = kMaxTokens) const;

  // For outputs: elements are aligned, no two share memory, and none lies in `other`.
  const Argument& is_writable() const;
  const Argument& is_apart_from(const char* other_name, const Tensor& other) const;

  // Axes are matched from the last, as in broadcasting.
  template <int kRank>
  View<kRank> view() const {
    View<kRank> result{.data = static_cast<std::byte*>(tensor_->data), .dtype = tensor_->dtype};
    for (int axis = 1; axis <= rank(); ++axis) {
      if (tensor_->shape[-axis] > 1) {
        result.stride_bytes[kRank - axis] = tensor_->strides[-axis] * size_of(result.dtype);
      }
    }
    return result;
  }

 private:
  void check_alignment() const;

  const char* name_;
  const Tensor* tensor_;
};

}  // namespace softfuse
