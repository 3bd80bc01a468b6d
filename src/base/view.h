// The one source of global addresses. Every offset is computed in 64 bits.
#pragma once

#include "base/element.h"

namespace softfuse {

// Neighbouring elements that move as one.
template <class Element, int kWidth>
struct alignas(sizeof(Element) * kWidth) Vec {
  Element values[kWidth];
};

template <int kRank>
struct View {
  // An optional argument that was not given has no data.
  SOFTFUSE_INLINE explicit operator bool() const { return data != nullptr; }

  // Indices left out at the end are 0.
  template <class... Index>
  SOFTFUSE_INLINE int64_t offset(Index... index) const {
    static_assert(sizeof...(Index) <= kRank);
    int64_t bytes = 0;
    int axis = 0;
    ((bytes += static_cast<int64_t>(index) * stride_bytes[axis++]), ...);
    return bytes;
  }

  template <class... Index>
  SOFTFUSE_INLINE std::byte* at(Index... index) const {
    return data + offset(index...);
  }

  template <class T, class... Index>
  SOFTFUSE_INLINE T& element(Index... index) const {
    return *reinterpret_cast<T*>(at(index...));
  }

  // For inputs, which need not be aligned on the CPU.
  template <class T, class... Index>
  SOFTFUSE_INLINE T load(Index... index) const {
    return load_from<T>(at(index...));
  }

  template <class... Index>
  SOFTFUSE_INLINE float load_float(Index... index) const {
    const std::byte* address = at(index...);
    return with_float_type(dtype,
                           [=](auto type) { return load_as_float<decltype(type)>(address); });
  }

  template <class... Index>
  SOFTFUSE_INLINE void store_float(float value, Index... index) const {
    std::byte* address = at(index...);
    with_stored_type(dtype, [=](auto type) {
      *reinterpret_cast<decltype(type)*>(address) = static_cast<decltype(type)>(value);
    });
  }

  template <class... Index>
  SOFTFUSE_INLINE int64_t load_index(Index... index) const {
    return dtype == DType::kInt32 ? load<int32_t>(index...) : load<int64_t>(index...);
  }

  // Whether rows can be moved in aligned vectors of `bytes`.
  SOFTFUSE_INLINE bool rows_aligned_to(int bytes) const {
    auto low_bits = static_cast<int64_t>(reinterpret_cast<uintptr_t>(data));
    for (int axis = 0; axis < kRank - 1; ++axis) low_bits |= stride_bytes[axis];
    return low_bits % bytes == 0 && stride_bytes[kRank - 1] == size_of(dtype);
  }

  std::byte* data = nullptr;
  int64_t stride_bytes[kRank] = {};  // 0 on an axis that is broadcast, absent or of size 1.
  DType dtype = DType::kFloat32;
};

}  // namespace softfuse
