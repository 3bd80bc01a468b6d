// Reads a tensor's row as floats, and writes one from them.
#pragma once

#include <cstddef>

#include "math/view.h"

namespace softfuse::cpu {

SOFTFUSE_INLINE void widen_row(const View<4>& tensor, const std::byte* row, int count,
                               float* widened) {
  with_stored_type(tensor.dtype, [=, stride_bytes = tensor.stride_bytes[3]](auto type) {
    using Element = decltype(type);
    if (stride_bytes == sizeof(Element)) {
      const auto* elements = reinterpret_cast<const Element*>(row);
      for (int i = 0; i < count; ++i) widened[i] = static_cast<float>(elements[i]);
    } else {
      for (int i = 0; i < count; ++i) widened[i] = load_as_float<Element>(row + i * stride_bytes);
    }
  });
}

SOFTFUSE_INLINE void narrow_row(const float* widened, float factor, int count,
                                const View<4>& tensor, std::byte* row) {
  with_stored_type(tensor.dtype, [=, stride_bytes = tensor.stride_bytes[3]](auto type) {
    using Element = decltype(type);
    const auto write = [=](int64_t step) {
      for (int i = 0; i < count; ++i)
        *reinterpret_cast<Element*>(row + i * step) = Element(widened[i] * factor);
    };
    stride_bytes == sizeof(Element) ? write(sizeof(Element)) : write(stride_bytes);
  });
}

}  // namespace softfuse::cpu
