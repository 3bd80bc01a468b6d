// Where the sums of one slot of queries belong in their gradient.
#pragma once

#include "attention/backward/job.h"
#include "math/rows.h"

namespace softfuse::backward {

class QuerySlot {
 public:
  // `run` counts the slots of all heads.
  SOFTFUSE_INLINE QuerySlot(const Job& job, int run) : job_(job), head_(run / job.slot_count) {
    const Batch& batch = job.problem.batch;
    const int slot = run - head_ * job.slot_count;
    if (job.control->has_bad_offsets != 0) return;
    const int index = job.slots.sequence_of(batch.queries, slot);
    if (index == batch.size()) return;
    const Sequence owner = job.sequence(index);
    const int later_slots = slot - job.slots.first_of(batch.queries, index);
    outer_ = batch.outer_index(owner);
    tokens_ = {owner.queries.begin, owner.queries.end - later_slots * job.slot_rows()};
  }

  // A row that the slot lacks is left out.
  SOFTFUSE_INLINE void store(int row, int column, Octet sums) const {
    const int token = tokens_.end - job_.slot_rows() + row;
    if (token < tokens_.begin) return;
    sums.scale(job_.problem.rule.scale);
    row_of(job_.gradients.q, job_.problem.dim, outer_, token, head_).store(column, sums);
  }

 private:
  const Job& job_;
  int head_;
  int outer_ = 0;
  Range tokens_;  // From the sequence's first to the slot's last
};

}  // namespace softfuse::backward
