// What a kernel knows of the map through which TMA reads a float bias.
#pragma once

#include "ops/attention/problem.h"

namespace softfuse::sm90 {

// An axis along which the bias is broadcast has one row in a box.
struct BiasBox {
  SOFTFUSE_INLINE BiasBox(const View<4>& bias, int tile_heads, int tile_queries)
      : heads(bias.stride_bytes[1] == 0 ? 1 : tile_heads),
        queries(bias.stride_bytes[2] == 0 ? 1 : tile_queries) {}

  SOFTFUSE_INLINE int rows() const { return heads * queries; }

  int heads;
  int queries;
};

// With `aligns_end`, the last key ends a vector of 16 bytes, and this many columns precede the
// first.
SOFTFUSE_INLINE int bias_lead(const AttentionProblem& problem, bool aligns_end) {
  return aligns_end ? -problem.batch.keys.tokens & 7 : 0;
}

}  // namespace softfuse::sm90
