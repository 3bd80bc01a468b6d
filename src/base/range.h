// A half-open range of indices, and its division into blocks.
#pragma once

#include "base/portable.h"

namespace softfuse {

struct Range {
  SOFTFUSE_INLINE int size() const { return end - begin; }
  SOFTFUSE_INLINE bool contains(int index) const { return begin <= index && index < end; }
  SOFTFUSE_INLINE bool contains(Range part) const { return begin <= part.begin && part.end <= end; }
  // Its end may lie before its begin.
  SOFTFUSE_INLINE bool is_empty() const { return end <= begin; }

  // Bit i says whether `first + i` lies inside.
  SOFTFUSE_INLINE uint32_t bits_from(int first) const {
    const auto before = [first](int index) {
      const uint32_t count = static_cast<uint32_t>(max(index, first)) - first;
      return static_cast<uint32_t>((uint64_t{1} << min(count, 32U)) - 1);
    };
    return before(end) & ~before(begin);
  }

  int begin = 0;
  int end = 0;
};

SOFTFUSE_INLINE Range intersect(Range a, Range b) {
  return {max(a.begin, b.begin), min(a.end, b.end)};
}

// The least range that holds both.
SOFTFUSE_INLINE Range hull(Range a, Range b) {
  if (b.is_empty()) return a;
  if (a.is_empty()) return b;
  return {min(a.begin, b.begin), max(a.end, b.end)};
}

// An empty range still has one block, so that rows without keys need no path of their own.
SOFTFUSE_INLINE int count_blocks(Range range, int block_size) {
  return max(ceil_div(range.size(), block_size), 1);
}

// Only the last block can be short.
SOFTFUSE_INLINE Range block_of(Range range, int block, int block_size) {
  const int begin = range.begin + block * block_size;
  return {begin, begin + min(block_size, range.end - begin)};
}

// One of `splits` runs of blocks, as even as can be.
SOFTFUSE_INLINE Range split_of(Range range, int split, int splits, int block_size) {
  const int blocks = ceil_div(range.size(), block_size);
  const int each = blocks / splits;
  const auto start = [&, longer = blocks - each * splits](int index) {
    const int block = index * each + min(index, longer);
    return block == blocks ? range.end : range.begin + block * block_size;
  };
  return {start(split), start(split + 1)};
}

}  // namespace softfuse
