#include "ops/attention/backward/work.h"

#include "base/errors.h"

namespace softfuse::backward {

Schedule make_schedule(const CommonParams& params, Side side, int tile_rows, int workers,
                       Splits splits) {
  const AttentionProblem& problem = params.problem;
  const Offsets& own = side == Side::kKeys ? params.chunk.keys : params.chunk.queries;
  const BlockLayout tiles = cut_into_blocks(problem, own, tile_rows);
  const int split_count = splits.of_heads * splits.of_queries;
  const int head_groups = side == Side::kKeys ? problem.kv_heads * split_count : problem.heads;
  // Every worker fetches one work index past the last.
  const int limit = INT32_MAX - workers;
  if (tiles.count(own) > limit / max(head_groups, 1)) {
    fail("this call has up to ", tiles.count(own), " tiles for each of ", head_groups,
         " heads; the limit for their product is ", limit);
  }
  const bool tiles_differ = problem.mask.band.is_bounded() || problem.mask.needs_lists();
  const int head_group_tiles =
      max(ceil_div(own.tokens / max(own.values ? problem.batch.size() : 1, 1), tile_rows), 1);
  const int last_section = tiles_differ ? ceil_div(workers, head_group_tiles) : 0;
  return {.side = side,
          .tiles = tiles,
          .splits = split_count,
          .query_splits = Divisor(splits.of_queries),
          .other_heads = side == Side::kKeys ? ceil_div(problem.group(), splits.of_heads) : 1,
          .head_groups = head_groups,
          .last_section = last_section,
          .work_count = static_cast<int>(tiles.count(own) * head_groups)};
}

}  // namespace softfuse::backward
