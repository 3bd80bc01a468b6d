// Which keys a query keeps. Kernels ask this of a `Mask`, and mask_iterator.h of its blocks.
#pragma once

#include "ops/attention/sequence.h"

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

  int left = kUnbounded;
  int right = kUnbounded;
};

// What the mask keeps of one row of scores. On the CPU an `Index` is a vector, with a lane for each
// of several rows.
template <class Index>
struct RowMask {
  SOFTFUSE_INLINE auto keeps(int key) const { return (key >= begin) & (key < end); }
  SOFTFUSE_INLINE void set_lane(int lane, RowMask<int> row) {
    begin[lane] = row.begin;
    end[lane] = row.end;
  }

  Index begin{};
  Index end{};
};

// Queries and keys count from their sequence's first.
struct Mask {
  // The same mask, with the keys standing as the queries.
  SOFTFUSE_INLINE Mask transposed() const { return {{band.right, band.left}}; }

  SOFTFUSE_INLINE RowMask<int> row(const Sequence& sequence, int query) const {
    const Range kept = band.visible(sequence.position(query), sequence.keys.size());
    return {kept.begin, kept.end};
  }

  // No query keeps a key outside this range.
  SOFTFUSE_INLINE Range kept_by_any(const Sequence& sequence, Range queries) const {
    return {row(sequence, queries.begin).begin, row(sequence, queries.end - 1).end};
  }

  // Every query keeps every key inside this one. Its end may lie before its begin.
  SOFTFUSE_INLINE Range kept_by_all(const Sequence& sequence, Range queries) const {
    return {row(sequence, queries.end - 1).begin, row(sequence, queries.begin).end};
  }

  // Those before it may hold anything, or lie on freed pages.
  SOFTFUSE_INLINE int first_live_key(const Sequence& sequence) const {
    return row(sequence, 0).begin;
  }

  Band band;  // It bounds every mask, so plans estimate their work from it.
};

}  // namespace softfuse
