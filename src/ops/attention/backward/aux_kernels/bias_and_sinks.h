// The auxiliary kernels that finish the gradients of the bias and the sinks.
#pragma once

#include "ops/attention/backward/params.h"

namespace softfuse::backward {

SOFTFUSE_INLINE void store_gradient(float value, DType dtype, std::byte* address) {
  with_float_type(dtype, [=](auto type) {
    *reinterpret_cast<decltype(type)*>(address) = static_cast<decltype(type)>(value);
  });
}

// For each of the chunk's rows of scores, under a bias that is the same for all keys. Their dS
// cancels, but for the lse's and what the sink takes.
struct AddRowsToBias : CommonParams {
  SOFTFUSE_INLINE void run(int64_t item) const {
    const Offsets& queries = chunk.queries;
    const auto head = static_cast<int>(item % problem.heads);
    const auto query = static_cast<int>(item / problem.heads % queries.tokens);
    const auto in_chunk = static_cast<int>(item / problem.heads / queries.tokens);
    const int index = chunk.first + in_chunk;
    const int first_query_block = query_blocks.first_of(queries, in_chunk);
    const int from_end = queries.tokens - 1 - query;
    const RowStats row = row_stats(head, first_query_block, from_end);
    if (row.lse == kInfinity) return;
    const float of_lse = upstream.lse ? upstream.lse.load<float>(index, head, query) : 0;
    const float of_sink =
        scaling.probability(problem.sink(Sequence::Kind::kValid, head),
                            {reference(head, first_query_block, from_end), row.lse});
    add_to_bias((of_lse + of_sink * row.delta) * bias_factor(), index, head, query, 0);
  }
};

// For each element of the bias.
struct RoundBias : CommonParams {
  SOFTFUSE_INLINE void run(int64_t item) const {
    int64_t at[4];
    for (int axis = 3; axis >= 0; item /= bias_shape[axis--]) at[axis] = item % bias_shape[axis];
    const std::byte* address = bias_sums.at(at[0], at[1], at[2], at[3]);
    const double sum = bias_terms == BiasTerms::kAddedAsDoubles
                           ? *reinterpret_cast<const double*>(address)
                           : static_cast<double>(*reinterpret_cast<const int64_t*>(address));
    store_gradient(static_cast<float>(sum / bias_factor()), gradients.bias.dtype,
                   gradients.bias.at(at[0], at[1], at[2], at[3]));
  }
};

// For each query block of each head. Its sum takes the place of its first delta.
struct SumSinkQueryBlocks : CommonParams {
  SOFTFUSE_INLINE void run(auto team, int64_t item) const {
    const auto head = static_cast<int>(item / query_block_count);
    const auto query_block = static_cast<int>(item % query_block_count);
    const float sink = problem.sinks.load_float(head);
    const float* const row_references = references_of(head, query_block);
    float* const lse = stats_of(head, query_block);
    float* const deltas = lse + query_block_rows();
    float sum = 0;
    for_each_in(team, {0, query_block_rows()}, [&](int row) {
      if (lse[row] == kInfinity) return;
      sum -= scaling.probability(sink, {row_references[row], lse[row]}) * deltas[row];
    });
    sum = sum_over(team, sum);
    if (team.lane() == 0) deltas[0] = sum;
  }
};

// For each head. It adds the chunk to those before, so the last leaves the gradient.
struct RoundSinks : CommonParams {
  SOFTFUSE_INLINE void run(auto team, int64_t head) const {
    double sum = control->has_invalid_queries != 0 ? kNaN : 0;
    for_each_in(team, {0, query_block_count}, [&](int query_block) {
      sum += stats_of(static_cast<int>(head), query_block)[query_block_rows()];
    });
    sum = sum_over(team, sum);
    if (team.lane() != 0) return;
    sink_sums[head] += sum;
    store_gradient(static_cast<float>(sink_sums[head]), gradients.sinks.dtype,
                   gradients.sinks.at(head));
  }
};

}  // namespace softfuse::backward
