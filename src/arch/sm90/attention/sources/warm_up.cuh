// Memory would idle for microseconds while a paged call finds its first tiles and pages. So
// the consumers, idle too, bring an even sample of the batch's keys and values into L2.
//
// The kernel before may still be writing the lengths and the table. Whatever they hold is safe: TMA
// drops a box outside the cache, and the loads leave nothing stale in L1.
#pragma once

#include "arch/sm90/attention/shared_storage.cuh"

namespace softfuse::sm90 {

// Its low word.
template <class... Index, int kRank>
SOFTFUSE_DEVICE int peek_index(const View<kRank>& indices, Index... index) {
  return __ldcg(&indices.template element<int>(index...));
}

template <class Config>
SOFTFUSE_DEVICE void prefetch_pages(const ForwardParams& params) {
  constexpr auto kShape = Config::kShape;
  constexpr int kBlockBytes = 64 << 10;
  constexpr int kColumns = kShape.dim + (Config::kLoadsValues ? kShape.dim_v : 0);
  constexpr int kSpanBytes = kSpanKeys * kColumns * Config::kKvBytes;
  constexpr int kBlockSpans = kBlockBytes / kSpanBytes;
  const AttentionProblem& problem = params.problem;
  const Batch& batch = problem.batch;
  const int warp = ptx::opaque(threadIdx.x) / ptx::kWarpThreads - ptx::kWarpgroupWarps;
  const int own = ptx::lane() * Config::kConsumers * ptx::kWarpgroupWarps + warp;
  if (params.pages_take_boxes && own < kBlockSpans && batch.size() > 0) {
    // Heads vary fastest, since they are neighbours in the usual layout.
    const int sample = own * gridDim.x + blockIdx.x;
    const int sequence = sample / problem.kv_heads % batch.size();
    const int turn = sample / problem.kv_heads / batch.size();
    const int turns =
        ceil_div(ceil_div<int>(kBlockSpans * gridDim.x, problem.kv_heads), batch.size());

    const uint32_t first = peek_index(batch.key_lengths, sequence);
    const auto length = static_cast<int>(
        batch.has_key_offsets ? peek_index(batch.key_lengths, sequence + 1) - first : first);
    const int end = clamp(length, 0, batch.keys.longest());
    const int spans = ceil_div(min(end, problem.mask.band.left), kSpanKeys);
    if (turn < spans) {
      const int key = (end - 1 & -kSpanKeys) - turn * max(spans / turns, 1) * kSpanKeys;
      const Divisor& page_size = problem.pages.page_size;
      const int page = peek_index(problem.pages.ids, sequence, page_size.quotient(key));
      const auto prefetch = [&](const CUtensorMap& map, int columns) {
        for (int column = 0; column < columns; column += Config::box_columns(columns)) {
          ptx::tma_prefetch(
              map, {{column, page_size.remainder(key), sample % problem.kv_heads, page, 0}});
        }
      };
      prefetch(params.keys, kShape.dim);
      if (Config::kLoadsValues) prefetch(params.values, kShape.dim_v);
    }
  }
  __syncwarp();
}

}  // namespace softfuse::sm90
