// Where the rows of one slot of queries lie in their tensors.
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
    if (job.has_bad_offsets()) return;
    const int index = job.slots.sequence_of(batch.queries, slot);
    if (index == batch.size()) return;
    const Sequence owner = job.sequence(index);
    const int later_slots = slot - job.slots.first_of(batch.queries, index);
    outer_ = batch.outer_index(owner);
    tokens_ = {owner.queries.begin, owner.queries.end - later_slots * job.slot_rows()};
  }

  SOFTFUSE_INLINE bool has(int row) const { return token(row) >= tokens_.begin; }
  SOFTFUSE_INLINE Row row(const View<4>& tensor, int row, int width) const {
    return row_of(tensor, width, outer_, token(row), head_);
  }
  SOFTFUSE_INLINE float value(const View<3>& lse, int row) const {
    return lse.element<float>(outer_, head_, token(row));
  }

  // Into q's gradient. A row that the slot lacks is left out.
  SOFTFUSE_INLINE void store(int index, int column, Octet sums) const {
    if (!has(index)) return;
    sums.scale(job_.problem.rule.scale);
    row(job_.gradients.q, index, job_.problem.dim).store(column, sums);
  }

 private:
  SOFTFUSE_INLINE int token(int row) const { return tokens_.end - job_.slot_rows() + row; }

  const Job& job_;
  int head_;
  int outer_ = 0;
  Range tokens_;  // From the sequence's first to the slot's last
};

}  // namespace softfuse::backward
