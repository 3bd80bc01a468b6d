// The backward pass on any back end: its workspace, and the order of its kernels.
#pragma once

#include <algorithm>

#include "ops/attention/backward/back_end.h"

namespace softfuse::backward {

// Unfilled query blocks may take half as much as the filled ones, or else this much. It keeps the
// workspace in proportion to the real tokens, and a chunk long enough to hide its launches.
inline int count_chunk_sequences(const CommonParams& params) {
  constexpr int64_t kSpareBytes = int64_t{128} << 20;
  constexpr int kSummedColumns = 64;  // dQ is summed in whole multiples of these.
  const Batch& batch = params.problem.batch;
  const int64_t row_floats = round_up(params.problem.dim, kSummedColumns) + 3;
  const int64_t query_block_bytes = row_floats * int64_t{sizeof(float)} *
                                    params.query_block_rows() * std::max(params.problem.heads, 1);
  const int64_t filled = batch.query_count() / params.query_block_rows();
  const int64_t spare = std::max(filled / 2, kSpareBytes / query_block_bytes);
  if (params.query_blocks.count(batch.queries) <= filled + spare) return batch.size();
  const int64_t each = batch.is_packed() ? 1 : params.query_blocks.first_of(batch.queries, 1);
  const int most = static_cast<int>(std::max<int64_t>(spare / each, 1));
  return ceil_div(batch.size(), ceil_div(batch.size(), most));
}

class Pass {
 public:
  // The params have no workspace or gradients yet, and `problem` takes the place of theirs. The
  // back end must outlive the pass.
  Pass(const CommonParams& checked, const AttentionProblem& problem, BackEnd& back_end)
      : params(checked), back_end_(back_end) {
    params.problem = problem;
    params.query_blocks = cut_into_blocks(problem, batch().queries, back_end.block_rows());
    params.scaling = back_end.scaling();
    chunk_sequences_ = count_chunk_sequences(params);
    params.chunk = Chunk(batch(), nullptr, {0, chunk_sequences_});
    const int64_t query_blocks = params.query_blocks.count(params.chunk.queries);
    if (query_blocks > INT32_MAX / max(problem.heads, 1)) {
      fail("this call has up to ", query_blocks, " blocks of queries for each of ", problem.heads,
           " heads; the limit for their product is ", INT32_MAX);
    }
    params.query_block_count = static_cast<int>(query_blocks);

    int64_t stride_bytes = sizeof(int64_t);
    for (int axis = 3; axis >= 0; stride_bytes *= params.bias_shape[axis--]) {
      params.bias_sums.stride_bytes[axis] = params.bias_shape[axis] > 1 ? stride_bytes : 0;
    }
    const size_t sequences = batch().size();
    memory.reserve(params.control, 1);
    memory.reserve(params.bias_sums.data, bias_elements() * sizeof(int64_t));
    memory.reserve(params.sink_sums, problem.sinks ? problem.heads : 0);
    memory.reserve(params.magnitudes, sequences * problem.kv_heads);
    batch_bytes_ = memory.used();
    memory.reserve(params.work_counters, 2);
    const size_t summaries = problem.mask.spans.count > 0 ? query_blocks : 0;
    memory.reserve(params.span_groups, ceil_div<size_t>(summaries, SpanGroup::kQueryBlocks));
    memory.cleared_bytes = memory.used();
    back_end.plan(params, memory);
    const size_t rows = query_blocks * problem.heads * params.query_block_rows();
    memory.reserve(params.sequences, batch().is_packed() ? sequences + 1 : 0);
    memory.reserve(params.stats, 2 * rows);
    memory.reserve(params.references, rows);
    memory.reserve(params.span_summaries, summaries);
    if (back_end.splits_to_add() > 1) {
      reserve_splits(key_splits_, problem.dim);
      reserve_splits(value_splits_, problem.dim_v);
    }
  }

  // Once the memory is placed.
  void run(const Gradients& gradients) {
    params.gradients = gradients;
    params.chunk = Chunk(batch(), params.sequences, {0, batch().size()});
    open_batch();
    if (has_tiles() && params.bias_terms == BiasTerms::kAddedAsIntegers) {
      run_chunks(BiasTerms::kMeasured);
      clear_chunk();
    }
    run_chunks(params.bias_terms);
    if (key_splits_) {
      add_splits(key_splits_, gradients.k, params.problem.dim);
      add_splits(value_splits_, gradients.v, params.problem.dim_v);
    }
    clear_rest();
    back_end_.run(RoundBias{params}, bias_elements());
  }

  CommonParams params;
  Memory memory;

 private:
  const Batch& batch() const { return params.problem.batch; }
  bool has_tiles() const {
    return !params.problem.is_empty() && batch().size() > 0 && batch().keys.tokens > 0;
  }

  int64_t bias_elements() const {
    const auto& shape = params.bias_shape;
    return params.wants_bias ? int64_t{shape[0]} * shape[1] * shape[2] * shape[3] : 0;
  }

  int64_t key_count() const { return int64_t{batch().outer_size()} * batch().keys.tokens; }

  void reserve_splits(View<4>& sums, int width) {
    const int64_t row_bytes = round_up(width, kVecWidth) * int64_t{sizeof(float)};
    const int64_t key_bytes = row_bytes * params.problem.kv_heads * back_end_.splits_to_add();
    sums = {nullptr, {key_bytes * batch().keys.tokens, key_bytes, row_bytes, sizeof(float)}};
    memory.reserve(sums.data, key_bytes * key_count());
  }

  void add_splits(const View<4>& sums, const View<4>& gradient, int width) const {
    back_end_.run(SumSplits{params, sums, gradient, width, back_end_.splits_to_add()},
                  key_count() * params.problem.kv_heads * ceil_div(width, kVecWidth));
  }

  void open_batch() const {
    if (has_tiles()) back_end_.copy_operands();
    clear(params.control, memory.cleared_bytes);
    if (batch().is_packed()) {
      back_end_.run(CheckOffsets{params}, batch().size() + int64_t{1});
      back_end_.run(ListSequences{params}, batch().size() + int64_t{1});
    }
    if (params.scaling.is_for_float16 && has_tiles()) {
      back_end_.run(MeasureValues{params}, key_count() * params.problem.kv_heads);
    }
  }

  void clear(void* first, size_t bytes) const {
    back_end_.run(ClearRegions{first}, static_cast<int64_t>(bytes / kRegionAlignment));
  }
  void clear_chunk() const { clear(params.work_counters, memory.cleared_bytes - batch_bytes_); }

  static AuxKernel preparation_of(const CommonParams& own) {
    if (own.problem.dim_v % kVecWidth != 0 || !own.results.out.rows_aligned_to(16) ||
        !own.upstream.out.rows_aligned_to(16))
      return PrepareRows<>{own};
    return with_operand_type(own.results.out.dtype, [&](auto type) {
      return AuxKernel(PrepareRows<decltype(type)>{own});
    });
  }

  void run_chunk(const CommonParams& own) const {
    const int heads = own.problem.heads;
    const int64_t query_blocks = int64_t{own.query_block_count} * heads;
    if (own.span_summaries != nullptr && has_tiles())
      back_end_.run(SummarizeSpans{own}, own.query_block_count);
    back_end_.run(preparation_of(own),
                  query_blocks * own.query_block_rows() / PrepareRows<>::kRows);
    if (has_tiles() && own.wants_bias && !own.tiles_add_to_bias()) {
      back_end_.run(AddRowsToBias{own},
                    int64_t{own.chunk.size()} * own.chunk.queries.tokens * heads);
    }
    if (has_tiles()) back_end_.run_tiles(own);
    if (own.gradients.sinks && own.bias_terms != BiasTerms::kMeasured) {
      back_end_.run(SumSinkQueryBlocks{own}, query_blocks);
      back_end_.run(RoundSinks{own}, heads);
    }
  }

  // An empty batch has one chunk too.
  void run_chunks(BiasTerms bias_terms) const {
    CommonParams own = params;
    own.bias_terms = bias_terms;
    if (key_splits_) {
      own.gradients.k = key_splits_;
      own.gradients.v = value_splits_;
    }
    for (int first = 0;; clear_chunk()) {
      const int end = first + std::min(chunk_sequences_, batch().size() - first);
      own.chunk = Chunk(batch(), own.sequences, {first, end});
      run_chunk(own);
      if (end == batch().size()) return;
      first = end;
    }
  }

  void clear_rest() const {
    const AttentionProblem& problem = params.problem;
    if (has_tiles() && !batch().is_packed()) return;
    const auto clear_side = [&](const Offsets& side, const View<4>& gradient, int heads,
                                int width) {
      back_end_.run(ClearTokens{params, side, gradient, heads, width, !has_tiles()},
                    int64_t{side.tokens} * batch().outer_size());
    };
    clear_side(params.chunk.queries, params.gradients.q, problem.heads, problem.dim);
    clear_side(params.chunk.keys, params.gradients.k, problem.kv_heads, problem.dim);
    clear_side(params.chunk.keys, params.gradients.v, problem.kv_heads, problem.dim_v);
  }

  const BackEnd& back_end_;
  int chunk_sequences_;
  size_t batch_bytes_;  // Those that are cleared only once
  View<4> key_splits_;
  View<4> value_splits_;
};

}  // namespace softfuse::backward
