// The auxiliary kernel that turns an FP8 q, k or v into a contiguous copy in a wider type.
#pragma once

#include "base/rows.h"
#include "ops/kv_cache/pages.h"

namespace softfuse {

// For each vector of the copy.
struct Dequantise {
  SOFTFUSE_INLINE int vecs_per_row() const { return ceil_div(shape[3], kVecWidth); }
  int64_t items() const { return int64_t{shape[0]} * shape[1] * shape[2] * vecs_per_row(); }

  SOFTFUSE_INLINE void run(int64_t item) const {
    const int column = static_cast<int>(item % vecs_per_row()) * kVecWidth;
    const int64_t row = item / vecs_per_row();
    const auto head = static_cast<int>(row % shape[2]);
    const auto token = static_cast<int>(row / shape[2] % shape[1]);
    const auto outer = static_cast<int>(row / shape[2] / shape[1]);

    Vec<Float8E4M3, kVecWidth> stored{};
    if (column + kVecWidth <= shape[3] && source.rows_aligned_to(kVecWidth)) {
      stored = source.load<decltype(stored)>(outer, token, head, column);
    } else {
      for (int i = 0; i < kVecWidth; ++i) {
        if (column + i < shape[3])
          stored.values[i] = source.load<Float8E4M3>(outer, token, head, column + i);
      }
    }
    Vec8 real;
    for (int i = 0; i < kVecWidth; ++i) real.values[i] = static_cast<float>(stored.values[i]);
    real.scale(scale.of(head));
    row_of(copy, vecs_per_row() * kVecWidth, outer, token, head).store(column, real);
  }

  View<4> source;
  HeadScale scale;  // By the source's own heads
  std::array<int, 4> shape{};
  View<4> copy;  // Its rows are whole vectors.
};

}  // namespace softfuse
