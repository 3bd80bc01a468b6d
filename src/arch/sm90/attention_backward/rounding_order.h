// Numbers the sums that wait to be rounded, in the order in which the keys' tiles finish them.
#pragma once

#include <cstdint>

#include "ops/attention/backward/work.h"

namespace softfuse::backward {

// Rows of one head: a slot of queries, or a few keys whose gradients were summed in splits.
struct Rounding {
  Side side;
  int sequence;  // Within the chunk
  int head;
  int run;     // Of such rows, counted back from the sequence's end
  Range rows;  // Within the sequence. They start before 0 if they are short.
  // Which of the sequence's strips add to them, and how many tiles each has.
  Range strips;
  int strip_tiles;
};

class RoundingOrder {
 public:
  static constexpr int kKeys = 16;

  SOFTFUSE_INLINE RoundingOrder(const Job& job, const Schedule& schedule)
      : job_(job), schedule_(schedule) {}

  int64_t size() const {
    const Chunk& chunk = job_.chunk;
    return job_.problem.kv_heads * (job_.problem.group() * job_.slots.count(chunk.queries) +
                                    runs_per_tile() * schedule_.tiles.count(chunk.keys));
  }

  // Returns false for an index that stands for nothing.
  SOFTFUSE_INLINE bool find(int index, Rounding& found) const {
    const AttentionProblem& problem = job_.problem;
    found.sequence = sequence_of(job_.chunk.queries, index / problem.kv_heads,
                                 [&](int sequence) { return first_of(sequence); });
    if (found.sequence == job_.chunk.size()) return false;
    const int first = first_of(found.sequence);
    const int count = first_of(found.sequence + 1) - first;
    const int kv_head = (index - first * problem.kv_heads) / count;
    const int own = (index - first * problem.kv_heads) % count;

    const Sequence sequence = job_.sequence(found.sequence);
    const int slots = first_slot_of(found.sequence + 1) - first_slot_of(found.sequence);
    found.strip_tiles = schedule_.tiles.rows.quotient_up(sequence.keys.size());
    if (own < problem.group() * slots) {
      found.side = Side::kQueries;
      found.head = kv_head * problem.group() + own / slots;
      found.run = own % slots;
      found.rows = from_end(sequence.queries, found.run, job_.slot_rows());
      const int strip = found.head / (problem.group() / schedule_.splits);
      found.strips = {strip, strip + 1};
    } else {
      found.side = Side::kKeys;
      found.head = kv_head;
      found.run = own - problem.group() * slots;
      found.rows = from_end(sequence.keys, found.run, kKeys);
      found.strips = {kv_head * schedule_.splits, (kv_head + 1) * schedule_.splits};
    }
    return found.rows.end > 0;
  }

  SOFTFUSE_INLINE int first_slot_of(int sequence) const {
    return job_.slots.first_of(job_.chunk.queries, sequence);
  }

 private:
  SOFTFUSE_INLINE int runs_per_tile() const {
    return schedule_.splits > 1 ? schedule_.tiles.rows.value() / kKeys : 0;
  }

  // How many the sequences before it have, for one KV head.
  SOFTFUSE_INLINE int first_of(int sequence) const {
    return job_.problem.group() * first_slot_of(sequence) +
           runs_per_tile() * schedule_.tiles.first_of(job_.chunk.keys, sequence);
  }

  SOFTFUSE_INLINE static Range from_end(Range tokens, int run, int size) {
    const int end = tokens.size() - run * size;
    return {end - size, end};
  }

  const Job& job_;
  const Schedule& schedule_;
};

}  // namespace softfuse::backward
