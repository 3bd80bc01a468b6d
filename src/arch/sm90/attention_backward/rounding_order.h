// Numbers the sums that wait to be rounded, in the order in which the keys' tiles finish them.
#pragma once

#include "ops/attention/backward/work.h"

namespace softfuse::backward {

// Rows of one head: a query block, or a few keys whose gradients were summed in splits.
struct Rounding {
  Side side;
  int sequence;  // Within the chunk
  int head;
  int run;     // Of such rows, counted back from the sequence's end
  Range rows;  // Within the sequence
  // Which of the sequence's head groups add to them, and how many tiles each has.
  Range head_groups;
  int head_group_tiles;
};

class RoundingOrder {
 public:
  static constexpr int kKeys = 16;

  SOFTFUSE_INLINE RoundingOrder(const CommonParams& params, const Schedule& schedule, bool has_dq)
      : params_(params), schedule_(schedule), query_heads_(has_dq ? params.problem.group() : 0) {}

  int64_t size() const {
    const Chunk& chunk = params_.chunk;
    return params_.problem.kv_heads * (query_heads_ * params_.query_blocks.count(chunk.queries) +
                                       runs_per_tile() * schedule_.tiles.count(chunk.keys));
  }

  // Returns false for an index that stands for nothing.
  SOFTFUSE_INLINE bool find(int index, Rounding& found) const {
    const AttentionProblem& problem = params_.problem;
    found.sequence = sequence_of(params_.chunk.queries, index / problem.kv_heads,
                                 [&](int sequence) { return first_of(sequence); });
    if (found.sequence == params_.chunk.size()) return false;
    const int first = first_of(found.sequence);
    const int count = first_of(found.sequence + 1) - first;
    const int kv_head = (index - first * problem.kv_heads) / count;
    const int own = (index - first * problem.kv_heads) % count;

    const Sequence sequence = params_.sequence(found.sequence);
    const int query_blocks =
        first_query_block_of(found.sequence + 1) - first_query_block_of(found.sequence);
    found.head_group_tiles = schedule_.tiles.rows.quotient_up(sequence.keys.size());
    if (own < query_heads_ * query_blocks) {
      found.side = Side::kQueries;
      found.head = kv_head * problem.group() + own / query_blocks;
      found.run = own % query_blocks;
      found.rows = params_.query_blocks.rows_of(sequence.queries.size(), found.run);
      const int query_splits = schedule_.query_splits.value();
      const int head_group =
          kv_head * schedule_.splits + own / query_blocks / schedule_.other_heads * query_splits;
      found.head_groups = {head_group, head_group + query_splits};
    } else {
      found.side = Side::kKeys;
      found.head = kv_head;
      found.run = own - query_heads_ * query_blocks;
      const int end = sequence.keys.size() - found.run * kKeys;
      found.rows = {max(end - kKeys, 0), end};
      found.head_groups = {kv_head * schedule_.splits, (kv_head + 1) * schedule_.splits};
    }
    return !found.rows.is_empty();
  }

  SOFTFUSE_INLINE int first_query_block_of(int sequence) const {
    return params_.query_blocks.first_of(params_.chunk.queries, sequence);
  }

 private:
  SOFTFUSE_INLINE int runs_per_tile() const {
    return schedule_.splits > 1 ? schedule_.tiles.rows.value() / kKeys : 0;
  }

  // How many the sequences before it have, for one KV head.
  SOFTFUSE_INLINE int first_of(int sequence) const {
    return query_heads_ * first_query_block_of(sequence) +
           runs_per_tile() * schedule_.tiles.first_of(params_.chunk.keys, sequence);
  }

  const CommonParams& params_;
  const Schedule& schedule_;
  int query_heads_;  // Those of a KV head whose dQ has sums
};

}  // namespace softfuse::backward
