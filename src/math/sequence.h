// Where a sequence lies in its tensors, and what becomes of offsets that cannot be trusted.
#pragma once

#include <cstdint>

#include "math/key_range.h"
#include "math/portable.h"
#include "math/view.h"

namespace softfuse {

struct Sequence {
  // Rows that belong to no valid sequence are served as one that has no keys.
  enum class Kind : int32_t { kValid, kPadding, kInvalid };

  // The last query sits at the last key.
  SOFTFUSE_INLINE int position(int query) const { return query + (keys.size() - queries.size()); }
  SOFTFUSE_INLINE Range positions(Range run) const {
    return {position(run.begin), position(run.end)};
  }

  int index = 0;
  Range queries;  // Along the token axis of q
  Range keys;     // Along the token axis of k and v
  Kind kind = Kind::kValid;
};

// One cu_seqlens argument.
struct Offsets {
  SOFTFUSE_INLINE int64_t operator[](int i) const { return values.load_index(i); }

  // Out of range, or out of order with a neighbour that is in range: either of the two may be
  // wrong.
  SOFTFUSE_INLINE bool is_suspect(int i) const {
    const int64_t offset = (*this)[i];
    if (!in_range(offset) || (i == 0 && offset != 0)) return true;
    if (i > 0 && in_range((*this)[i - 1]) && (*this)[i - 1] > offset) return true;
    return i < sequences && in_range((*this)[i + 1]) && (*this)[i + 1] < offset;
  }

  SOFTFUSE_INLINE bool in_range(int64_t offset) const { return 0 <= offset && offset <= tokens; }

  // Only for a sequence whose two offsets are not suspect.
  SOFTFUSE_INLINE Range span(int sequence) const {
    return {static_cast<int>((*this)[sequence]), static_cast<int>((*this)[sequence + 1])};
  }

  View<1> values;  // No data in the dense form
  int sequences = 0;
  int tokens = 0;  // The size of the token axis
  int max_length = INT32_MAX;
};

// The sequences of a call, dense or packed.
struct Batch {
  SOFTFUSE_INLINE bool is_packed() const { return static_cast<bool>(queries.values); }
  SOFTFUSE_INLINE int size() const { return queries.sequences; }

  // Where a sequence lies along its tensors' first axis, which the packed form lacks.
  SOFTFUSE_INLINE int outer_index(const Sequence& sequence) const {
    return is_packed() ? 0 : sequence.index;
  }

  SOFTFUSE_INLINE Sequence dense_sequence(int index) const {
    return {index, {0, queries.tokens}, {0, keys.tokens}};
  }

  // The query offsets before `trusted` are not suspect; with sound offsets that is size() + 1 of
  // them. For each index up to size() this gives rows of q, and together they cover q exactly once:
  // the trusted sequences, then all the remaining rows as padding or, after a bad offset, invalid.
  SOFTFUSE_INLINE Sequence packed_sequence(int index, int64_t trusted) const {
    const auto rest = static_cast<int>(greater<int64_t>(trusted - 1, 0));
    if (index > rest) return {};
    if (index == rest) {
      const Range rows{trusted > 0 ? static_cast<int>(queries[rest]) : 0, queries.tokens};
      return {0, rows, {}, trusted > size() ? Sequence::Kind::kPadding : Sequence::Kind::kInvalid};
    }
    const Range rows = queries.span(index);
    if (keys.is_suspect(index) || keys.is_suspect(index + 1) || rows.size() > queries.max_length ||
        keys.span(index).size() > keys.max_length) {
      return {index, rows, {}, Sequence::Kind::kInvalid};
    }
    return {index, rows, keys.span(index)};
  }

  Offsets queries;
  Offsets keys;
};

}  // namespace softfuse
