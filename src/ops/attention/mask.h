// Which keys a query sees, and how a run of queries walks through them in blocks.
#pragma once

#include <cstdint>

#include "base/portable.h"
#include "base/range.h"

namespace softfuse {

// The window and the causal flag in one: position p sees keys p - left to p + right.
struct Band {
  static constexpr int kUnbounded = INT32_MAX;

  SOFTFUSE_INLINE bool is_bounded() const { return left != kUnbounded || right != kUnbounded; }

  // A position is negative where a sequence has more queries than keys. No sum here overflows, not
  // even on a branch that is not taken: the GPU compiler has been seen to use those.
  SOFTFUSE_INLINE Range visible(int position, int keys) const {
    return {max(position, left) - left, max(min(position, keys - 1 - right) + right + 1, 0)};
  }

  // The keys that at least one of the positions sees.
  SOFTFUSE_INLINE Range visible_to_any(Range positions, int keys) const {
    return {visible(positions.begin, keys).begin, visible(positions.end - 1, keys).end};
  }

  // The keys that all of them see. If there are none, end may lie before begin.
  SOFTFUSE_INLINE Range visible_to_all(Range positions, int keys) const {
    return {visible(positions.end - 1, keys).begin, visible(positions.begin, keys).end};
  }

  int left = kUnbounded;
  int right = kUnbounded;
};

// The blocks of `range` that are full and lie inside `inner`: those that need no mask.
SOFTFUSE_INLINE Range blocks_inside(Range range, Range inner, int block_size) {
  return {ceil_div(max(inner.begin - range.begin, 0), block_size),
          (min(inner.end, range.end) - range.begin) / block_size};
}

}  // namespace softfuse
