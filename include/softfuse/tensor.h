// Views of the caller's memory. The library never owns a tensor.
#pragma once

#include <array>
#include <cstdint>
#include <initializer_list>
#include <span>

#include "softfuse/export.h"

namespace softfuse {

enum class DType : uint8_t {
  kBool,
  kUInt8,
  kInt8,
  kInt16,
  kInt32,
  kInt64,
  kFloat8E4M3,
  kFloat8E5M2,
  kFloat16,
  kBFloat16,
  kFloat32,
  kFloat64,
  kFloat8E4M3Fnuz,  // The FP8 of AMD's MI300, for caches only
  kOther,           // Lets a binding pass on any tensor, to be refused by name.
};

struct Device {
  enum class Kind : uint8_t { kCpu, kCuda };

  static constexpr Device cpu() { return {Kind::kCpu, 0}; }
  static constexpr Device cuda(int index = 0) { return {Kind::kCuda, index}; }
  bool operator==(const Device&) const = default;

  Kind kind = Kind::kCpu;
  int index = 0;
};

// A shape or a list of strides.
class SOFTFUSE_API Dims {
 public:
  static constexpr int kMaxRank = 8;

  Dims() = default;
  explicit Dims(std::span<const int64_t> values);
  Dims(std::initializer_list<int64_t> values) : Dims(std::span(values.begin(), values.size())) {}

  int rank() const { return rank_; }
  // A negative axis counts from the end.
  int64_t operator[](int axis) const { return values_[axis < 0 ? axis + rank_ : axis]; }
  int64_t& operator[](int axis) { return values_[axis < 0 ? axis + rank_ : axis]; }
  const int64_t* begin() const { return values_.data(); }
  const int64_t* end() const { return values_.data() + rank_; }
  bool operator==(const Dims&) const = default;

 private:
  std::array<int64_t, kMaxRank> values_{};
  int rank_ = 0;
};

struct SOFTFUSE_API Tensor {
  // A row-major view without gaps.
  static Tensor contiguous(void* data, DType dtype, const Dims& shape, Device device = {});

  void* data = nullptr;  // Aligned to one element. Inputs are only read.
  DType dtype = DType::kFloat32;
  Dims shape;
  Dims strides;  // In elements.
  Device device;
};

}  // namespace softfuse
