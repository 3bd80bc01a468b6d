// The auxiliary kernels that find the valid sequences, and write the tokens that no tile has.
#pragma once

#include "ops/attention/backward/params.h"

namespace softfuse::backward {

// For each offset of a packed batch.
struct CheckOffsets : CommonParams {
  SOFTFUSE_INLINE void run(int64_t item) const {
    const auto index = static_cast<int>(item);
    if (looks_wrong(problem.batch, index)) raise_atomically(control->faults.has_suspects, 1);
    raise_atomically(control->faults.lost_offsets, count_lost_after(problem.batch, index));
  }
};

// For each of them again. A sequence is valid here exactly if it was in the forward pass.
struct ListSequences : CommonParams {
  SOFTFUSE_INLINE void run(int64_t item) const {
    const auto index = static_cast<int>(item);
    const Sequence sequence = sequence_of(problem.batch, index, control->faults);
    sequences[index].index = index;
    sequences[index].kind = sequence.kind;
    list(problem.batch.queries, index, &Sequence::queries);
    list(problem.batch.keys, index, &Sequence::keys);
    if (sequence.kind != Sequence::Kind::kInvalid) return;
    raise_flag(control->has_invalid_sequences);
    if (sequence.queries.size() > 0) raise_flag(control->has_invalid_queries);
  }

 private:
  SOFTFUSE_INLINE void list(const Offsets& offsets, int index, Range Sequence::*side) const {
    const RowShare share = share_of(offsets, index, control->faults);
    for (int i = index; i < share.next; ++i) {
      sequences[i].*side = i == index ? share.rows : Range{share.rows.end, share.rows.end};
    }
  }
};

// For each token of a gradient, with the whole batch as the chunk. It writes those that no tile
// has: NaN for an invalid sequence, and zeros for the rest.
struct ClearTokens : CommonParams {
  SOFTFUSE_INLINE void run(auto team, int64_t item) const {
    const bool has_invalid = control->has_invalid_sequences != 0;
    if (!has_invalid && !clears_all && item < side[side.sequences]) return;
    const auto outer = static_cast<int>(item / side.tokens);
    const auto token = static_cast<int>(item % side.tokens);
    const Sequence::Kind kind = owner_of(side, outer, token).kind;
    if (kind == Sequence::Kind::kValid && !clears_all) return;
    Vec8 filler;
    for (float& value : filler.values) value = kind == Sequence::Kind::kInvalid ? kNaN : 0;
    for (int head = 0; head < heads; ++head) {
      const Row row = row_of(gradient, width, outer, token, head);
      for_each_in<kVecWidth>(team, {0, width}, [&](int column) { row.store(column, filler); });
    }
  }

  Offsets side;
  View<4> gradient;
  int heads;
  int width;
  bool clears_all;
};

}  // namespace softfuse::backward
