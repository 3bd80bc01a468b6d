#include "ops/attention/backward/work.h"

#include "base/errors.h"

namespace softfuse::backward {

Schedule make_schedule(const Job& job, Side side, int tile_rows, int workers, int splits) {
  const AttentionProblem& problem = job.problem;
  const Offsets& own = side == Side::kKeys ? job.chunk.keys : job.chunk.queries;
  const Slots tiles{Divisor(tile_rows)};
  const int strips = side == Side::kKeys ? problem.kv_heads * splits : problem.heads;
  // Every worker draws one ticket past the last.
  const int limit = INT32_MAX - workers;
  if (tiles.count(own) > limit / greater(strips, 1)) {
    fail("this call has up to ", tiles.count(own), " tiles for each of ", strips,
         " heads; the limit for their product is ", limit);
  }
  const bool tiles_differ = problem.rule.band.is_bounded();
  const int strip_tiles = greater(
      ceil_div(own.tokens / greater(own.values ? problem.batch.size() : 1, 1), tile_rows), 1);
  return {side,
          tiles,
          splits,
          strips,
          1,
          tiles_differ ? ceil_div(workers, strip_tiles) : 0,
          static_cast<int>(tiles.count(own) * strips)};
}

}  // namespace softfuse::backward
