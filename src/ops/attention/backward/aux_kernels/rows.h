// The auxiliary kernels that prepare what the tiles need to know of each row.
#pragma once

#include "ops/attention/backward/query_block.h"

namespace softfuse::backward {

// For each row of v, with the whole batch as the chunk. Dead rows are not read.
struct MeasureValues : CommonParams {
  SOFTFUSE_INLINE void run(auto team, int64_t item) const {
    const auto kv_head = static_cast<int>(item % problem.kv_heads);
    const auto place = static_cast<int>(item / problem.kv_heads);
    const int outer = place / chunk.keys.tokens;
    const int token = place % chunk.keys.tokens;
    const Sequence owner = owner_of(chunk.keys, outer, token);
    const int first_live = owner.keys.begin + problem.mask.band.first_live_key(owner);
    if (owner.kind != Sequence::Kind::kValid || token < first_live) return;
    const Row row = row_of(problem.v, problem.dim_v, outer, token, kv_head);
    const float squared = dot(team, row, row) * problem.dropout.factor * problem.dropout.factor;
    // A row that no query keeps may hold anything.
    if (team.lane() == 0 && squared < kInfinity)
      raise_magnitude(magnitudes_of(owner.index, kv_head).v_squared, squared);
  }
};

// For each query block.
struct SummarizeSpans : CommonParams {
  SOFTFUSE_INLINE void run(auto team, int64_t item) const {
    const QueryBlock query_block(*this, static_cast<int>(item));
    if (!query_block.has(query_block_rows() - 1)) return;
    SpanSummary summary;
    problem.mask.spans.summarize(team, query_block.sequence(), query_block.queries(), summary);
    for_each_in(team, {0, problem.mask.spans.count}, [&](int span) {
      span_summaries[item].of[span] = summary.of[span];
      span_groups[item / SpanGroup::kQueryBlocks].add(span, summary.of[span].any);
    });
  }
};

// For each few rows of each query block of each head, since finding them costs more than reading
// one. A row without a query or without keys gets probabilities of 0.
//
// With an `Element`, the rows of out and dO are whole, aligned vectors of it. Their loads then wait
// together, and the kernel is a fifth as long.
template <class Element = void>
struct PrepareRows : CommonParams {
  static constexpr int kRows = 4;

  SOFTFUSE_INLINE void run(auto team, int64_t item) const {
    // A query block's rows are a power of two.
    const int first_row = static_cast<int>(item * kRows & (query_block_rows() - 1));
    const auto run = static_cast<int>(item * kRows >> (31 - leading_zeros(query_block_rows())));
    const QueryBlock query_block(*this, run);
    // Loaded first, so that they arrive together with the rows.
    float lses[kRows];
    SOFTFUSE_UNROLL
    for (int i = 0; i < kRows; ++i)
      lses[i] = query_block.has(first_row + i) ? query_block.value(results.lse, first_row + i)
                                               : kInfinity;
    float dots[kRows] = {};
    if (query_block.has(first_row + kRows - 1)) multiply(team, query_block, first_row, dots);

    float* const query_block_stats = stats_of(0, run);  // Heads follow each other.
    for_each_in(team, {0, kRows}, [&](int own) {
      const int row = first_row + own;
      const float lse = select(lses, own);
      const bool has_keys = fabsf(lse) != kInfinity;
      const SplitLse split =
          scaling.split(lse, [&] { return query_block.value(results.lse_residual, row); });
      float delta = has_keys ? select(dots, own) : 0;
      if (upstream.lse && has_keys) delta -= query_block.value(upstream.lse, row);
      references_of(0, run)[row] = split.reference;
      query_block_stats[row] = split.lse;
      query_block_stats[query_block_rows() + row] = delta;
      if (split.reference != 0)
        raise_magnitude(query_block.magnitudes().reference, split.reference);
      if (is_for_float16() && has_keys) raise_magnitude(query_block.magnitudes().delta, delta);
    });
  }

 private:
  // Unlike an index, it leaves them in registers.
  SOFTFUSE_INLINE static float select(const float (&values)[kRows], int index) {
    float chosen = values[0];
    SOFTFUSE_UNROLL
    for (int i = 1; i < kRows; ++i) chosen = i == index ? values[i] : chosen;
    return chosen;
  }

  SOFTFUSE_INLINE bool is_for_float16() const {
    constexpr bool kMayBe = std::is_void_v<Element> || std::is_same_v<Element, Float16>;
    return kMayBe && scaling.is_for_float16;
  }

  SOFTFUSE_INLINE static auto load(const Row& row, int column) {
    if constexpr (std::is_void_v<Element>) {
      return row.load(column);
    } else {
      return row.View::load<StoredVec8<Element>>(column);
    }
  }

  // The last of the rows stands in for those that the query block lacks.
  SOFTFUSE_INLINE void multiply(auto team, const QueryBlock& query_block, int first_row,
                                float (&dots)[kRows]) const {
    float squares[kRows] = {};
    for_each_in<kVecWidth>(team, {0, problem.dim_v}, [&](int column) {
      decltype(load({}, 0)) outs[kRows];
      decltype(load({}, 0)) d_outs[kRows];
      SOFTFUSE_UNROLL
      for (int i = 0; i < kRows; ++i) {
        const int row = first_row + (query_block.has(first_row + i) ? i : kRows - 1);
        outs[i] = load(query_block.row(results.out, row, problem.dim_v), column);
        d_outs[i] = load(query_block.row(upstream.out, row, problem.dim_v), column);
      }
      // Across the rows, or the compiler would put off each one's loads until its turn.
      float sums[kRows] = {};
      SOFTFUSE_UNROLL
      for (int j = 0; j < kVecWidth; ++j) {
        for (int i = 0; i < kRows; ++i) {
          const auto d_out = static_cast<float>(d_outs[i].values[j]);
          sums[i] = fmaf(static_cast<float>(outs[i].values[j]), d_out, sums[i]);
          squares[i] = fmaf(d_out, d_out, squares[i]);
        }
      }
      for (int i = 0; i < kRows; ++i) dots[i] += sums[i];
    });
    for (float& dot : dots) dot = sum_over(team, dot);
    if (is_for_float16()) {
      float largest = 0;
      for (const float square : squares) largest = fmaxf(largest, sum_over(team, square));
      if (team.lane() == 0) raise_magnitude(query_block.magnitudes().do_squared, largest);
    }
  }
};

}  // namespace softfuse::backward
