// Where the rows of one slot of queries lie in their tensors.
#pragma once

#include "base/rows.h"
#include "ops/attention/backward/params.h"

namespace softfuse::backward {

class QuerySlot {
 public:
  // `run` counts the slots of all heads.
  SOFTFUSE_INLINE QuerySlot(const Job& job, int run) : job_(job), head_(run / job.slot_count) {
    const Offsets& queries = job.chunk.queries;
    const int slot = run - head_ * job.slot_count;
    const int index = job.slots.sequence_of(queries, slot);
    if (index == job.chunk.size()) return;
    const Sequence owner = job.sequence(index);
    const int later_slots = slot - job.slots.first_of(queries, index);
    sequence_ = owner.index;
    outer_ = job.problem.batch.outer_index(owner);
    tokens_ = {owner.queries.begin, owner.queries.end - later_slots * job.slot_rows()};
  }

  SOFTFUSE_INLINE bool has(int row) const { return token(row) >= tokens_.begin; }
  SOFTFUSE_INLINE Row row(const View<4>& tensor, int row, int width) const {
    return row_of(tensor, width, outer_, token(row), head_);
  }
  SOFTFUSE_INLINE float value(const View<3>& lse, int row) const {
    return lse.load<float>(outer_, head_, token(row));
  }
  SOFTFUSE_INLINE Magnitudes& magnitudes() const {
    return job_.magnitudes_of(sequence_, kv_head());
  }

  // Into q's gradient. A row that the slot lacks is left out.
  SOFTFUSE_INLINE void store(int index, int column, Octet sums) const {
    if (!has(index)) return;
    sums.scale(job_.dq_and_dk_factor(sequence_, kv_head()));
    row(job_.gradients.q, index, job_.problem.dim).store(column, sums);
  }

 private:
  SOFTFUSE_INLINE int kv_head() const { return head_ / job_.problem.group(); }
  SOFTFUSE_INLINE int token(int row) const { return tokens_.end - job_.slot_rows() + row; }

  const Job& job_;
  int head_;
  int sequence_ = 0;
  int outer_ = 0;
  Range tokens_;  // From the sequence's first to the slot's last
};

}  // namespace softfuse::backward
