// Which keys a query sees, and how a run of queries walks through them in blocks.
#pragma once

#include <cstdint>

#include "math/portable.h"

namespace softfuse {

struct Range {
  SOFTFUSE_INLINE int size() const { return end - begin; }

  int begin = 0;
  int end = 0;
};

// The window and the causal flag in one: position p sees keys p - left to p + right.
struct Band {
  static constexpr int kUnbounded = INT32_MAX;

  // A position is negative where a sequence has more queries than keys. No sum here overflows.
  SOFTFUSE_INLINE Range visible(int position, int keys) const {
    const int begin = position > left ? position - left : 0;
    const int end = position < keys - right ? greater(position + right + 1, 0) : keys;
    return {begin, end};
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

// An empty range still has one block, so that rows without keys need no path of their own.
SOFTFUSE_INLINE int count_blocks(Range range, int block_size) {
  return greater(ceil_div(range.size(), block_size), 1);
}

// Only the last block can be short.
SOFTFUSE_INLINE Range block_of(Range range, int block, int block_size) {
  const int begin = range.begin + block * block_size;
  return {begin, begin + lesser(block_size, range.end - begin)};
}

// The blocks of `range` that are full and lie inside `inner`: those that need no mask.
SOFTFUSE_INLINE Range blocks_inside(Range range, Range inner, int block_size) {
  return {ceil_div(inner.begin - range.begin, block_size), (inner.end - range.begin) / block_size};
}

}  // namespace softfuse
