// Reads a tensor's row as floats, and writes one from them.
#pragma once

#include <span>

#include "arch/cpu/halves.h"
#include "base/view.h"

namespace softfuse::cpu {

// Runs of a known length become whole vectors, without the checks of a general loop.
template <int kRun, class Element>
SOFTFUSE_INLINE void widen_run(Element /*type*/, const std::byte* run, float* widened) {
  Element elements[kRun];
  memcpy(elements, run, sizeof(elements));
  for (int i = 0; i < kRun; ++i) widened[i] = static_cast<float>(elements[i]);
}

#ifdef __F16C__
template <int kRun>
SOFTFUSE_INLINE void widen_run(Float16 /*type*/, const std::byte* run, float* widened) {
  for (int i = 0; i < kRun; i += kHalfLanes)
    _mm256_storeu_ps(widened + i, load_halves(run + i * sizeof(Float16)));
}
#endif

SOFTFUSE_INLINE void widen_rows(const View<4>& tensor, std::span<const std::byte* const> rows,
                                int count, float* widened, ptrdiff_t pitch) {
  with_stored_type(tensor.dtype, [=, stride_bytes = tensor.stride_bytes[3]](auto type) {
    using Element = decltype(type);
    constexpr int kRun = 32;
    const int in_runs = stride_bytes == sizeof(Element) ? count / kRun * kRun : 0;
    float* out = widened;
    for (const std::byte* row : rows) {
      for (int first = 0; first < in_runs; first += kRun)
        widen_run<kRun>(type, row + first * sizeof(Element), out + first);
      for (int i = in_runs; i < count; ++i) out[i] = load_as_float<Element>(row + i * stride_bytes);
      out += pitch;
    }
  });
}

SOFTFUSE_INLINE void widen_row(const View<4>& tensor, const std::byte* row, int count,
                               float* widened) {
  widen_rows(tensor, {&row, 1}, count, widened, 0);
}

template <int kRank>
SOFTFUSE_INLINE void narrow_row(const float* widened, float factor, int count,
                                const View<kRank>& tensor, std::byte* row) {
  with_stored_type(tensor.dtype, [=, stride_bytes = tensor.stride_bytes[kRank - 1]](auto type) {
    using Element = decltype(type);
    const auto write = [=](int64_t step) {
      for (int i = 0; i < count; ++i)
        *reinterpret_cast<Element*>(row + i * step) = Element(widened[i] * factor);
    };
    stride_bytes == sizeof(Element) ? write(sizeof(Element)) : write(stride_bytes);
  });
}

}  // namespace softfuse::cpu
