// How the backward pass numbers runs of tokens, a chunk of the batch at a time.
#pragma once

#include "base/divisor.h"
#include "ops/attention/problem.h"

namespace softfuse::backward {

// For things that are numbered sequence by sequence, from `first_of(sequence)`. Past the last
// sequence's, it gives the number of sequences.
SOFTFUSE_INLINE int sequence_of(const Offsets& offsets, int number, auto first_of) {
  if (!offsets.values) return min(number / max(first_of(1), 1), offsets.sequences);
  int low = 0;
  for (int high = offsets.sequences; low < high;) {
    const int middle = high - (high - low) / 2;
    first_of(middle) <= number ? low = middle : high = middle - 1;
  }
  return low;
}

// A block is a run of `rows` tokens of one sequence. This numbers a chunk's without a pass over it,
// so a packed sequence may get one more than it needs.
struct BlockLayout {
  SOFTFUSE_INLINE int first_of(const Offsets& offsets, int sequence) const {
    if (!offsets.values) return sequence * rows.quotient_up(offsets.tokens);
    return rows.quotient(static_cast<int>(offsets[sequence] - offsets[0])) + sequence;
  }

  SOFTFUSE_INLINE int sequence_of(const Offsets& offsets, int query_block) const {
    return backward::sequence_of(offsets, query_block,
                                 [&](int index) { return first_of(offsets, index); });
  }

  // At most, whatever the offsets hold.
  int64_t count(const Offsets& offsets) const {
    if (!offsets.values) return int64_t{offsets.sequences} * rows.quotient_up(offsets.tokens);
    return int64_t{rows.quotient(offsets.tokens)} + offsets.sequences;
  }

  // A sequence's blocks count back from its end. Past its first, the result is empty.
  SOFTFUSE_INLINE Range rows_of(int length, int block) const {
    const int end = length - block * rows.value();
    return {max(end - rows.value() + overhang, 0), block == 0 ? length : end + overhang};
  }

  // Where a row lies among the blocks' places, both counted back from the end. A short block's rows
  // take its last places.
  SOFTFUSE_INLINE int place_of(int from_end) const {
    return from_end < rows.value() - overhang ? from_end : from_end + overhang;
  }

  Divisor rows;
  int overhang = 0;  // The rows that a dense sequence's last block lacks, if its first is whole
};

// A sequence is cut from its end, where the two sides of a band meet. But a table's blocks start at
// the first token, and one that straddled two blocks on either side would cost four.
inline BlockLayout cut_into_blocks(const AttentionProblem& problem, const Offsets& side, int rows) {
  // TMA takes a bias only from keys that are aligned with the last.
  const bool follows_table = problem.mask.table_count > 0 && !problem.modifier.bias;
  return {Divisor(rows), follows_table ? (rows - side.tokens % rows) % rows : 0};
}

// A chunk is the sequences that the tiles take at once. Each fills whole query blocks of the
// workspace, so a batch of many short ones comes in several chunks.
struct Chunk {
  Chunk() = default;

  // `sequences` are a packed batch's, in order. Their tokens follow each other without gaps.
  Chunk(const Batch& batch, Sequence* sequences, Range indices)
      : first(indices.begin), queries(batch.queries), keys(batch.keys) {
    queries.sequences = keys.sequences = indices.size();
    if (sequences == nullptr) return;
    const auto starts_of = [](Range& tokens) {
      return View<1>{
          reinterpret_cast<std::byte*>(&tokens.begin), {sizeof(Sequence)}, DType::kInt32};
    };
    queries.values = starts_of(sequences[first].queries);
    keys.values = starts_of(sequences[first].keys);
  }

  SOFTFUSE_INLINE int size() const { return queries.sequences; }

  int first = 0;  // Within the batch
  // Sequences count from the chunk's first, and tokens from the batch's.
  Offsets queries;
  Offsets keys;
};

}  // namespace softfuse::backward
