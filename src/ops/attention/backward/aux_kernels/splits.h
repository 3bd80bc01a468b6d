// The auxiliary kernel that adds up the splits of dK or dV, in order.
#pragma once

#include "ops/attention/backward/params.h"

namespace softfuse::backward {

// For each eight columns of each head of each key, with the whole batch as the chunk.
struct SumSplits : CommonParams {
  SOFTFUSE_INLINE void run(int64_t item) const {
    const int vecs = ceil_div(width, kVecWidth);
    const auto column = static_cast<int>(item % vecs) * kVecWidth;
    const auto head = static_cast<int>(item / vecs % problem.kv_heads);
    const int64_t key = item / vecs / problem.kv_heads;
    const auto outer = static_cast<int>(key / chunk.keys.tokens);
    const auto token = static_cast<int>(key % chunk.keys.tokens);
    if (owner_of(chunk.keys, outer, token).kind != Sequence::Kind::kValid) return;
    Vec8 sum{};
    SOFTFUSE_UNROLL_BY_4
    for (int split = 0; split < splits; ++split) {
      Row row = row_of(sums, width, outer, token, head * splits + split);
      row.dtype = DType::kFloat32;  // So that the compiler knows it
      sum.add(row.load(column));
    }
    row_of(gradient, width, outer, token, head).store(column, sum);
  }

  View<4> sums;  // Float32, with a head for each split of each KV head
  View<4> gradient;
  int width;
  int splits;
};

}  // namespace softfuse::backward
