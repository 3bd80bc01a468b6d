// The epilogue of transposed accumulators: a float32 result, or partial rows.
#pragma once

#include "arch/cuda/attention/rows.cuh"
#include "arch/sm90/attention_wide/gemms.cuh"
#include "arch/sm90/attention_wide/shared_storage.cuh"

namespace softfuse::sm90::wide {

// By the warp that took a row's softmax, for the warps that hold its sums.
template <class Config>
class OutcomeWriter : cuda::WarpRows<Config> {
 public:
  SOFTFUSE_DEVICE explicit OutcomeWriter(const cuda::WarpRows<Config>& rows)
      : cuda::WarpRows<Config>(rows) {}

  // `row` is one of the warp's, and `part` the CTA's index among those with the same rows.
  SOFTFUSE_DEVICE RowOutcome settle(int row, SoftmaxState state, int part) const {
    if (!this->is_real(row)) return {};
    const cuda::WorkTile& work = this->work_;
    const AttentionProblem& problem = this->params_.problem;
    const AttentionResults& results = this->params_.results;
    const Schedule& schedule = this->params_.schedule;
    const int partial_row = this->partial_row(row);
    float* const partial = schedule.partials.accum_row(partial_row);
    Shares shares{1, 0};
    if (work.resumes) shares = state.add(schedule.partials.state(partial_row, part));
    if (work.is_partial) {
      schedule.partials.state(partial_row, part) = state;
      return {shares, partial, reinterpret_cast<std::byte*>(partial)};
    }

    const int head = this->head(row);
    const int token = this->token(row);
    const CombinedSoftmax total =
        combine(state, SoftmaxState::of_term(problem.sink(work.sequence.kind, head)));
    if (part == 0) results.store_lse(total.state, work.sequence.index, head, token);
    const float factor = total.factor_a * problem.dropout.factor;
    return {{shares.own * factor, shares.other * factor},
            partial,
            results.out.at(problem.batch.outer_index(work.sequence), token, head)};
  }
};

// `outcomes` start at the warp's first query, and `column` is the thread's first.
template <class Config>
SOFTFUSE_DEVICE void store_transposed(TransposedSums<Config>& accum, const Params& params,
                                      const WorkTile& work, const RowOutcome* outcomes,
                                      int column) {
  const int count = params.problem.dim_v - column;
  if (count <= 0) return;
  if (work.resumes) {
    accum.for_each_query([&](int query, float(&sums)[4]) {
      const RowOutcome& outcome = outcomes[query];
      const auto* const address = reinterpret_cast<const float4*>(outcome.earlier + column);
      const auto earlier = bits_as<Partials::Quad>(outcome.earlier ? __ldcs(address) : float4{});
      for (int i = 0; i < 4; ++i) {
        sums[i] = outcome.shares.own * sums[i] + outcome.shares.other * earlier.values[i];
      }
    });
  } else {
    accum.for_each_query([&](int query, float(&sums)[4]) {
      for (float& sum : sums) sum *= outcomes[query].shares.own;
    });
  }
  accum.store(column, count, work.is_partial || params.out_is_vectorized,
              params.results.out.stride_bytes[3],
              [&](int query) { return outcomes[query].destination; });
}

}  // namespace softfuse::sm90::wide
