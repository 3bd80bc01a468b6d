// Which rows belong to which sequence, whatever the offsets hold. A bad offset makes the sequences
// that it bounds invalid, and no others.
#pragma once

#include "base/team.h"
#include "ops/attention/sequence.h"

namespace softfuse {

// What is wrong with a batch's offsets, found in one pass over them.
struct OffsetFaults {
  int has_suspects;
  // The last ones, from where even those that are not suspect fall out of order.
  int lost_offsets;
};

struct RowShare {
  Range rows;
  bool is_sound;
  int next;  // The index whose rows follow. Those between have none.
};

// Offsets of which some are wrong. None of this is inlined, since the planner runs from a cold
// instruction cache and pays for each line of code that it jumps over.
class SuspectOffsets {
 public:
  // All after this one, if the next that is not suspect lies before it.
  SOFTFUSE_RARELY_RUN static int count_lost_after(Offsets offsets, int i) {
    if (is_suspect(offsets, i)) return 0;
    const int next = next_trusted(offsets, i, offsets.sequences + 1);
    return descends(possible(offsets, i), possible(offsets, next)) ? offsets.sequences - i : 0;
  }

  // Rows that suspect offsets bound all go to the first index among them.
  SOFTFUSE_RARELY_RUN static RowShare share(Offsets offsets, int index, int lost_offsets) {
    const int usable = offsets.sequences + 1 - lost_offsets;
    const bool is_trusted = index < usable && !is_suspect(offsets, index);
    if (!is_trusted && index > 0) return {{}, false, index};
    const int next = next_trusted(offsets, index, usable);
    const bool has_next = next < usable;
    return {{index > 0 ? possible(offsets, index) : 0,
             has_next ? possible(offsets, next) : offsets.tokens},
            is_trusted && next == index + 1 && (has_next || index == offsets.sequences),
            has_next ? next : offsets.sequences + 1};
  }

 private:
  static constexpr int kImpossible = -1;

  SOFTFUSE_INLINE static int possible(const Offsets& offsets, int i) {
    if (i < 0 || i > offsets.sequences) return kImpossible;
    const int64_t offset = offsets[i];
    return (i > 0 ? offsets.in_range(offset) : offset == 0) ? static_cast<int>(offset)
                                                            : kImpossible;
  }

  SOFTFUSE_INLINE static bool descends(int from, int to) { return to != kImpossible && from > to; }

  // Out of range, or out of order with a neighbour. Of two such neighbours both are suspect, unless
  // the offsets around them point to one.
  SOFTFUSE_RARELY_RUN static bool is_suspect(Offsets offsets, int i) {
    const int own = possible(offsets, i);
    const int before = possible(offsets, i - 1);
    const int after = possible(offsets, i + 1);
    const bool is_wrong_elsewhere = descends(before, after);
    return own == kImpossible ||
           (descends(before, own) &&
            (!is_wrong_elsewhere || descends(possible(offsets, i - 2), own))) ||
           (descends(own, after) &&
            (!is_wrong_elsewhere || descends(own, possible(offsets, i + 2))));
  }

  SOFTFUSE_INLINE static int next_trusted(const Offsets& offsets, int i, int end) {
    SOFTFUSE_DO_NOT_UNROLL
    for (++i; i < end && is_suspect(offsets, i);) ++i;
    return i;
  }
};

// The functions below take each index up to the count of sequences, which stands for the padding.

SOFTFUSE_INLINE int64_t end_of(const Offsets& offsets, int index) {
  return index < offsets.sequences ? offsets[index + 1] : offsets.tokens;
}

// True for some index exactly if some offset is suspect.
SOFTFUSE_INLINE bool looks_wrong(const Offsets& offsets, int index) {
  const int64_t start = offsets[index];
  return start > end_of(offsets, index) || (index == 0 && start != 0);
}

SOFTFUSE_INLINE bool looks_wrong(const Batch& batch, int index) {
  return looks_wrong(batch.queries, index) || (batch.keys.values && looks_wrong(batch.keys, index));
}

SOFTFUSE_INLINE int count_lost_after(const Batch& batch, int index) {
  return max(SuspectOffsets::count_lost_after(batch.queries, index),
             batch.keys.values ? SuspectOffsets::count_lost_after(batch.keys, index) : 0);
}

SOFTFUSE_INLINE OffsetFaults find_faults(auto team, const Batch& batch) {
  const Range all{0, batch.size() + 1};
  OffsetFaults faults{};
  for_each_in(team, all, [&](int i) { faults.has_suspects |= looks_wrong(batch, i) ? 1 : 0; });
  faults.has_suspects = team.greatest(faults.has_suspects);
  if (faults.has_suspects != 0) [[unlikely]] {
    int lost = 0;
    for_each_in(team, all, [&](int i) { lost = max(lost, count_lost_after(batch, i)); });
    faults.lost_offsets = team.greatest(lost);
  }
  return faults;
}

// Together the shares cover the tokens once and in order.
SOFTFUSE_INLINE RowShare share_of(const Offsets& offsets, int index, OffsetFaults faults) {
  if (faults.has_suspects != 0) [[unlikely]] {
    return SuspectOffsets::share(offsets, index, faults.lost_offsets);
  }
  return {{static_cast<int>(offsets[index]), static_cast<int>(end_of(offsets, index))},
          true,
          index + 1};
}

SOFTFUSE_INLINE Sequence sequence_of(const Batch& batch, int index, OffsetFaults faults) {
  if (!batch.is_packed()) return batch.dense_sequence(index);
  const RowShare own = share_of(batch.queries, index, faults);
  if (index == batch.size()) return {0, own.rows, {}, Sequence::Kind::kPadding};
  const Sequence invalid{index, own.rows, {}, Sequence::Kind::kInvalid};
  if (!own.is_sound || own.rows.size() > batch.queries.max_length) return invalid;
  if (batch.key_lengths) {
    const int64_t length = batch.key_length(index);
    if (length < 0 || length > batch.keys.longest()) return invalid;
    return {index, own.rows, {0, static_cast<int>(length)}};
  }
  const RowShare key_share = share_of(batch.keys, index, faults);
  if (!key_share.is_sound || key_share.rows.size() > batch.keys.max_length) return invalid;
  return {index, own.rows, key_share.rows};
}

}  // namespace softfuse
