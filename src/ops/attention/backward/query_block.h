// Where the rows of one query block lie in their tensors.
#pragma once

#include "ops/attention/backward/params.h"

namespace softfuse::backward {

class QueryBlock {
 public:
  // `run` counts the query blocks of all heads.
  SOFTFUSE_INLINE QueryBlock(const CommonParams& params, int run)
      : params_(params), head_(run / params.query_block_count) {
    const Offsets& queries = params.chunk.queries;
    const int query_block = run - head_ * params.query_block_count;
    const int index = params.query_blocks.sequence_of(queries, query_block);
    if (index == params.chunk.size()) return;
    const Sequence owner = params.sequence(index);
    const int later_query_blocks = query_block - params.query_blocks.first_of(queries, index);
    sequence_ = owner.index;
    outer_ = params.problem.batch.outer_index(owner);
    const Range rows = params.query_blocks.rows_of(owner.queries.size(), later_query_blocks);
    tokens_ = {owner.queries.begin + rows.begin, owner.queries.begin + rows.end};
  }

  SOFTFUSE_INLINE bool has(int row) const { return token(row) >= tokens_.begin; }
  SOFTFUSE_INLINE Row row(const View<4>& tensor, int row, int width) const {
    return row_of(tensor, width, outer_, token(row), head_);
  }
  SOFTFUSE_INLINE float value(const View<3>& lse, int row) const {
    return lse.load<float>(outer_, head_, token(row));
  }
  // These two are for a query block that has its last row.
  SOFTFUSE_INLINE Sequence sequence() const {
    return params_.sequence(sequence_ - params_.chunk.first);
  }
  SOFTFUSE_INLINE Range queries() const {
    const int first = sequence().queries.begin;
    return {tokens_.begin - first, tokens_.end - first};
  }

  SOFTFUSE_INLINE Magnitudes& magnitudes() const {
    return params_.magnitudes_of(sequence_, kv_head());
  }

  // Into dQ. A row that the query block lacks is left out.
  SOFTFUSE_INLINE void store(int index, int column, Vec8 sums) const {
    if (!has(index)) return;
    sums.scale(params_.dq_and_dk_factor(sequence_, kv_head()));
    row(params_.gradients.q, index, params_.problem.dim).store(column, sums);
  }

 private:
  SOFTFUSE_INLINE int kv_head() const { return head_ / params_.problem.group(); }
  SOFTFUSE_INLINE int token(int row) const {
    return tokens_.end - params_.query_block_rows() + row;
  }

  const CommonParams& params_;
  int head_;
  int sequence_ = 0;
  int outer_ = 0;
  Range tokens_;
};

}  // namespace softfuse::backward
