#include "attention/schedule.h"

#include <algorithm>

#include "core/errors.h"

namespace softfuse {

Schedule make_schedule(const AttentionProblem& problem, Tiling tiling, int most_workers) {
  const Batch& batch = problem.batch;
  const int strips = problem.heads / tiling.shape.heads();
  // Each packed sequence, and the padding after the last, may end in a short tile.
  const int64_t tiles = ceil_div(batch.queries.tokens, tiling.shape.tokens);
  const int64_t slots = batch.is_packed() ? tiles + batch.size() : tiles * batch.size();
  const int64_t tickets = slots * strips;
  // Every worker draws one ticket past the last.
  const int limit = INT32_MAX - most_workers;
  if (tickets > limit) {
    fail("this call has up to ", tickets, " tiles of queries; the limit is ", limit);
  }
  const auto count = static_cast<int>(tickets);
  return {tiling, strips, count, std::min(count, most_workers)};
}

}  // namespace softfuse
