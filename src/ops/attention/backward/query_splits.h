// Many queries over few keys leave too few tiles of keys for a device. Each tile's queries are then
// split among several workers.
#pragma once

#include "base/errors.h"
#include "ops/attention/backward/work.h"

namespace softfuse::backward {

// For tiles whose heads are already split `head_splits` ways.
inline int count_query_splits(const AttentionProblem& problem, int tile_keys, int workers,
                              int head_splits = 1) {
  // What opening and storing a tile costs, in queries. A split's sums also pass through memory.
  constexpr int64_t kTileCost = 128;
  constexpr int64_t kSplitCost = 384;
  constexpr int64_t kMaxSumFloats = 32 << 20;
  constexpr int kLeastQueries = 128;  // No block of queries is longer.

  const Batch& batch = problem.batch;
  const Band band = problem.mask.band;
  const int64_t tiles =
      BlockLayout{Divisor(tile_keys)}.count(batch.keys) * problem.kv_heads * head_splits;
  if (tiles == 0 || problem.is_empty()) return 1;
  const int64_t queries = batch.query_count() / max(batch.size(), 1);
  const int64_t met = int64_t{min(band.left, batch.keys.tokens)} + band.right + tile_keys;
  const auto cost = [&](int64_t splits) {
    const int64_t longest =
        min(ceil_div(queries, splits), met) * ceil_div(problem.group(), head_splits);
    return ceil_div<int64_t>(tiles * splits, workers) *
           (longest + (splits > 1 ? kSplitCost : kTileCost));
  };
  const int64_t most = min(queries / kLeastQueries,
                           kMaxSumFloats / tiles / tile_keys / (problem.dim + problem.dim_v));

  // Tiles of different lengths do not end in waves: short ones fill the gaps.
  const bool are_alike = !batch.is_packed() && !band.is_bounded() && !problem.mask.needs_lists();
  int64_t best = 1;
  int64_t best_cost = cost(1) / 5 * 4;  // The estimate is rough, so the gain must be clear.
  for (int64_t waves = 1; waves <= (are_alike ? 4 : 1); ++waves) {
    const int64_t splits = min(waves * workers / tiles, most);
    if (splits < 2 || cost(splits) >= best_cost) continue;
    best = splits;
    best_cost = cost(splits);
  }
  return static_cast<int>(best);
}

// As `make_schedule`, with as many splits of a tile of keys as pay.
inline Schedule make_split_schedule(const CommonParams& params, Side side, int tile_rows,
                                    int workers, int head_splits = 1) {
  const int query_splits =
      side == Side::kKeys ? count_query_splits(params.problem, tile_rows, workers, head_splits) : 1;
  return make_schedule(params, side, tile_rows, workers, {head_splits, query_splits});
}

// For `explain`.
inline std::string describe_query_splits(const Schedule& schedule) {
  const int splits = schedule.query_splits.value();
  return splits > 1 ? text(" The queries of a tile of keys are split ", splits, " ways.") : "";
}

}  // namespace softfuse::backward
