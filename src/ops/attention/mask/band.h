// The window and the causal flag in one: position p sees keys p - left to p + right. It bounds
// every mask, so plans estimate their work from it.
#pragma once

#include "ops/attention/sequence.h"

namespace softfuse {

// Queries and keys count from their sequence's first.
struct Band {
  static constexpr int kUnbounded = INT32_MAX;

  SOFTFUSE_INLINE bool is_bounded() const { return left != kUnbounded || right != kUnbounded; }

  // The same band, with the keys standing as the queries.
  SOFTFUSE_INLINE Band transposed() const { return {right, left}; }

  // A position is negative where a sequence has more queries than keys. No sum here overflows, not
  // even on a branch that is not taken: the GPU compiler has been seen to use those.
  SOFTFUSE_INLINE Range visible(int position, int keys) const {
    return {max(position, left) - left, max(min(position, keys - 1 - right) + right + 1, 0)};
  }

  SOFTFUSE_INLINE Range row(const Sequence& sequence, int query) const {
    return visible(sequence.position(query), sequence.keys.size());
  }

  // No query keeps a key outside this range.
  SOFTFUSE_INLINE Range kept_by_any(const Sequence& sequence, Range queries) const {
    return {row(sequence, queries.begin).begin, row(sequence, queries.end - 1).end};
  }

  // Every query keeps every key inside this one.
  SOFTFUSE_INLINE Range kept_by_all(const Sequence& sequence, Range queries) const {
    return {row(sequence, queries.end - 1).begin, row(sequence, queries.begin).end};
  }

  // Those before it may hold anything, or lie on freed pages.
  SOFTFUSE_INLINE int first_live_key(const Sequence& sequence) const {
    return row(sequence, 0).begin;
  }

  int left = kUnbounded;
  int right = kUnbounded;
};

// What a mask keeps of a rectangle of scores. It may err towards a partial block.
struct Cover {
  Range keys;  // No query keeps one outside them.
  bool is_full;
};

}  // namespace softfuse
