// A warp's rows of dK or dV, while they are summed and when they are done.
#pragma once

#include "arch/cuda/attention_backward/store.cuh"
#include "arch/sm90/attention_backward/shared_storage.cuh"

namespace softfuse::backward::fused {

// By one thread, once it has finished its share of a tile that is shared out. `arrival` tells the
// shares apart. The last part's thread then sees what the others have written.
SOFTFUSE_DEVICE bool is_last_part(const Params& params, const Work& work, int arrival) {
  __threadfence();
  const int earlier = atomicAdd(&params.lists.parts[work.first_buffer].arrivals[arrival], 1);
  __threadfence();
  return earlier + 1 == work.parts;
}

// `warp` counts among the consumers' warps.
template <class Config, bool kIsDv>
struct DkvAccum : tile::Accumulator<kIsDv ? Config::kShape.dim_v : Config::kShape.dim> {
  static constexpr Shape kShape = Config::kShape;
  static constexpr int kColumns = kShape.key_columns();
  static constexpr int kFirstColumn = kIsDv ? kShape.summed_columns() : 0;

  static SOFTFUSE_DEVICE FlushBuffer flush_buffer(const Params& params, int warp) {
    return {params.sums.flushed, (blockIdx.x * kColumns + kFirstColumn) / 2, warp};
  }

  static SOFTFUSE_DEVICE FlushBuffer part_buffer(const Params& params, int buffer, int warp) {
    return {params.sums.of_parts, (buffer * kColumns + kFirstColumn) / 2, warp};
  }

  SOFTFUSE_DEVICE void store(const Params& params, const Work& work, int first_row,
                             auto& staging) const {
    const AttentionProblem& problem = params.problem;
    if (params.sums.splits > 1) return store_split(params, work, first_row);
    store_rows(*this, gradient_factor<typename Config::Input>(params, work, kIsDv),
               kIsDv ? params.gradients.v : params.gradients.k, kIsDv ? problem.dim_v : problem.dim,
               origin_of(work, work.head), first_row - work.rows.begin, 0, staging);
  }

  SOFTFUSE_DEVICE void store_split(const Params& params, const Work& work, int first_row) const {
    for (int own = 0; own < tile::kThreadRows; ++own) {
      const int key = first_row + fragment_row(ptx::lane(), own);
      const bool is_own = key >= work.rows.begin;
      float* const first = params.sums.key_row(params, work.outer, work.view.queries.begin + key,
                                               work.head, work.split) +
                           kFirstColumn + fragment_first_column(ptx::lane());
#pragma unroll
      for (int i = 2 * own; i < this->kCount; i += 4) {
        const float2 pair{this->values[i], this->values[i + 1]};
        if (is_own) __stcg(reinterpret_cast<float2*>(first + element_column(i)), pair);
      }
    }
    // The scheduler's own fence, as it counts the tile, covers only its CTA.
    if constexpr (Config::kIsPair && kIsDv) __threadfence();
  }
};

}  // namespace softfuse::backward::fused
