// Where a sequence lies in its tensors, and what becomes of offsets that cannot be trusted.
#pragma once

#include "base/range.h"
#include "base/view.h"

namespace softfuse {

struct Sequence {
  // Rows that belong to no valid sequence are served as one that has no keys.
  enum class Kind : int32_t { kValid, kPadding, kInvalid };

  // The last query sits at the last key.
  SOFTFUSE_INLINE int position(int query) const { return query + (keys.size() - queries.size()); }

  int index = 0;
  Range queries;  // Along the token axis of q
  Range keys;     // Along the token axis of k and v
  Kind kind = Kind::kValid;
};

// One cu_seqlens argument.
struct Offsets {
  SOFTFUSE_INLINE int64_t operator[](int i) const { return values.load_index(i); }
  SOFTFUSE_INLINE bool in_range(int64_t offset) const { return 0 <= offset && offset <= tokens; }
  SOFTFUSE_INLINE int longest() const { return min(tokens, max_length); }

  View<1> values;  // Absent in the dense form
  int sequences = 0;
  int tokens = 0;  // The size of the token axis, or what a row of the page table can hold
  int max_length = INT32_MAX;
};

// The sequences of a call, dense, packed or paged. The queries of a paged call are packed.
struct Batch {
  SOFTFUSE_INLINE bool is_packed() const { return static_cast<bool>(queries.values); }
  SOFTFUSE_INLINE int size() const { return queries.sequences; }

  SOFTFUSE_INLINE int query_count() const { return queries.tokens * outer_size(); }

  // The tensors' first axis, which the packed form lacks, and where a sequence lies along it.
  SOFTFUSE_INLINE int outer_size() const { return is_packed() ? 1 : size(); }
  SOFTFUSE_INLINE int outer_index(const Sequence& sequence) const {
    return is_packed() ? 0 : sequence.index;
  }

  SOFTFUSE_INLINE Sequence dense_sequence(int index) const {
    return {index, {0, queries.tokens}, {0, keys.tokens}};
  }

  // Of a paged sequence. It wraps, so that any two offsets give some number to check.
  SOFTFUSE_INLINE int64_t key_length(int index) const {
    const uint64_t first = key_lengths.load_index(index);
    return static_cast<int64_t>(has_key_offsets ? key_lengths.load_index(index + 1) - first
                                                : first);
  }

  Offsets queries;
  Offsets keys;
  View<1> key_lengths;           // Paged only
  bool has_key_offsets = false;  // Those are then running totals, and one more.
};

}  // namespace softfuse
