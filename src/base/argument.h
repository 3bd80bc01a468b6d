// The checks of single arguments: numbers, and tensors, which they turn into views.
#pragma once

#include <initializer_list>

#include "base/errors.h"
#include "base/view.h"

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

inline float check_finite(const char* name, double value) {
  require(std::abs(value) <= FLT_MAX, name, " is ", value, "; it must be finite in float32");
  return static_cast<float>(value);
}

// Over a larger cap the scale underflows, once the factors of an FP8 cache have joined it.
inline float check_softcap(double cap, const char* name = "softcap") {
  require(1e-20 <= cap && cap <= 1e20, name, " is ", cap,
          "; it must be positive, from 1e-20 to 1e20, or left out");
  return static_cast<float>(cap);
}

inline float ratio_as_float(double a, double b) {
  return static_cast<float>(clamp<double>(a / b, -FLT_MAX, FLT_MAX));
}

// A tensor with its name.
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
