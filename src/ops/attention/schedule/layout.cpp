#include "ops/attention/schedule/layout.h"

#include <algorithm>

#include "ops/attention/schedule/split_rule.h"

namespace softfuse {
namespace {

constexpr int64_t kMaxSplitBytes = int64_t{480} << 20;

// The combine kernel numbers its threads, one for each quad of two rows or more, in 32 bits.
int64_t max_split_rows(int columns) { return (int64_t{1} << 34) / std::max(columns, 256); }

// Upper bounds on what splitting adds.
struct SplitRoom {
  int64_t entries = 0;
  int64_t rows = 0;
};

SplitRoom automatic_room(const AttentionProblem& problem, const KernelShape& kernel_shape,
                         const Schedule& schedule, int64_t entries) {
  const Batch& batch = problem.batch;
  const Tiling& decode = schedule.tilings[kDecodes];
  // Unless it is paged, a call pays for combining only where it has many keys for few queries.
  const bool has_few_queries =
      entries * decode.head_groups.value() < int64_t{4} * kernel_shape.workers &&
      batch.keys.tokens / 2 >= batch.queries.tokens;
  if (!problem.pages && !has_few_queries) return {};

  const auto usual_queries = ceil_div<int64_t>(batch.query_count(), std::max(batch.size(), 1));
  const int64_t worker_rows =
      std::min<int64_t>(int64_t{2} * kernel_shape.tile_rows,
                        kMaxSplitsPerWorker * usual_queries * decode.shape.heads());
  return {
      ceil_div(kQueues * kMaxSplitsPerWorker * kernel_shape.workers, decode.head_groups.value()),
      kernel_shape.workers * worker_rows};
}

SplitRoom split_room(const AttentionProblem& problem, const KernelShape& kernel_shape,
                     const Schedule& schedule, int64_t entries) {
  const Batch& batch = problem.batch;
  const Splitting splitting = problem.splitting;
  const int blocks = count_blocks({0, batch.keys.longest()}, kernel_shape.block_keys);
  if (problem.is_empty()) return {};
  if (splitting.forced == 0 && !splitting.is_batch_invariant) {
    const int64_t band_keys = int64_t{problem.mask.band.left} + problem.mask.band.right;
    const int64_t tiles = int64_t{batch.size()} * schedule.tilings[kDecodes].head_groups.value();
    const bool are_few_decodes =
        problem.pages && batch.queries.tokens <= batch.size() && tiles <= kernel_shape.workers / 2;
    const bool is_short = std::min<int64_t>(blocks, band_keys / kernel_shape.block_keys + 1) <
                          kMinSplitBlocks / (are_few_decodes ? 2 : 1);
    return is_short ? SplitRoom{} : automatic_room(problem, kernel_shape, schedule, entries);
  }

  const bool is_forced = splitting.forced > 0;
  const int64_t splits = is_forced ? std::min(splitting.forced, blocks)
                                   : std::min(kMaxInvariantSplits, blocks / kMinPrefillBlocks);
  if (splits <= 1) return {};
  const int64_t queries =
      is_forced ? batch.query_count() : std::min<int64_t>(batch.query_count(), batch.size());
  const int64_t row_bytes = kernel_shape.partial_columns * int64_t{sizeof(float)} +
                            kernel_shape.partial_parts * int64_t{sizeof(SoftmaxState)};
  const int64_t max_splits =
      kMaxSplitBytes / row_bytes / problem.heads / std::max<int64_t>(queries, 1);
  // Batch-invariant splits cannot give way to a large batch, so only their numbering limits them.
  require(!is_forced || splits <= max_splits, "num_splits is ", splitting.forced, ", which for ",
          queries, " queries needs more than ", kMaxSplitBytes >> 20, " MiB; it must be at most ",
          std::max<int64_t>(max_splits, 1));
  const int64_t max_rows = max_split_rows(kernel_shape.partial_columns);
  require(splits * queries <= max_rows / problem.heads, "this call would split ", queries,
          " queries of ", problem.heads, " heads ", splits, " ways; the limit for that product is ",
          max_rows);
  return {splits * (is_forced ? entries : queries), splits * queries * problem.heads};
}

// Clearing the counter and the first atomic would take a tenth of a brief call, or more.
bool is_static(const AttentionProblem& problem, const KernelShape& kernel_shape,
               const Schedule& schedule) {
  // Opening and storing a tile takes about as long as a block.
  const int64_t tile_blocks = int64_t{kernel_shape.most_blocks(problem)} + 1;
  return kernel_shape.may_schedule_statically &&
         schedule.work_limit * tile_blocks <= kBriefBlocks * schedule.workers;
}

// A tile whose heads overhang their group has rows to no purpose, and may not be stored by TMA. So
// it is worthwhile only where it leaves at most this many tiles in the place of others.
int64_t worthwhile_tiles(int64_t others) { return others * 3 / 4; }

// As many heads as divide the group, unless more leave a short dense sequence far fewer tiles.
Tiling tile_prefills(const AttentionProblem& problem, int rows, int group, int max_heads) {
  const auto count_tiles = [&](const Tiling& tiling) {
    return int64_t{tiling.tokens.quotient_up(problem.batch.queries.tokens)} *
           tiling.head_groups.value();
  };
  Tiling best(TileShape::packing(rows, group, max_heads), problem.kv_heads, group);
  if (problem.batch.is_packed()) return best;
  int64_t most_tiles = worthwhile_tiles(count_tiles(best));
  for (int heads = 2 * best.shape.heads(); heads <= max_heads && heads < 2 * group; heads *= 2) {
    const Tiling wider(TileShape::covering(rows, heads, heads), problem.kv_heads, group);
    if (count_tiles(wider) > most_tiles) continue;
    best = wider;
    most_tiles = count_tiles(wider) - 1;
  }
  return best;
}

}  // namespace

ScheduleLayout::ScheduleLayout(const AttentionProblem& problem, const KernelShape& kernel_shape,
                               int extra_partial_rows, Workspace& workspace) {
  const Batch& batch = problem.batch;
  const int group = std::max(problem.group(), 1);
  const int rows = kernel_shape.tile_rows;
  // The heads of a tile share their mask.
  const int max_heads = problem.mask.varies_with_head ? 1 : kernel_shape.max_tile_heads;
  const Tiling prefill = tile_prefills(problem, rows, group, max_heads);
  const Tiling decode(TileShape::covering(rows, group, max_heads), problem.kv_heads, group);
  tilings[kPrefills] = prefill;
  tilings[kDecodes] = decode;
  // Where few heads divide the group, several of a decode's tiles are fewer than a prefill's one.
  const int64_t decode_tiles =
      batch.is_packed()
          ? worthwhile_tiles(prefill.groups_per_kv_head.value()) / decode.groups_per_kv_head.value()
          : 1;
  most_decode_queries = decode.shape.tokens * static_cast<int>(std::max<int64_t>(decode_tiles, 1));
  key_alignment = kernel_shape.key_alignment;
  block_keys = Divisor(kernel_shape.block_keys);
  // The host cannot see a mask. Most keep more keys for later queries, as the causal one does.
  ordering_band = problem.mask.band;
  if (problem.mask.needs_lists() && !ordering_band.is_bounded()) ordering_band.right = 0;

  // Each packed sequence, and the padding after the last, may end in a short tile.
  const int64_t tiles = ceil_div(batch.queries.tokens, prefill.shape.tokens);
  const int64_t more_decode_tiles =
      std::min<int64_t>((batch.size() + int64_t{1}) * std::max<int64_t>(decode_tiles - 1, 0),
                        batch.queries.tokens / decode.shape.tokens);
  const int64_t whole_entries =
      batch.is_packed() ? tiles + batch.size() + more_decode_tiles : tiles * batch.size();
  const SplitRoom room = split_room(problem, kernel_shape, *this, whole_entries);
  const int64_t most_entries = whole_entries + room.entries;
  // Every worker fetches one work index past the last.
  const int limit = INT32_MAX - kernel_shape.workers;
  if (most_entries > limit / prefill.head_groups.value()) {
    fail("this call has up to ", most_entries, " tiles of queries for each of ",
         prefill.head_groups.value(), " head groups; the limit for their product is ", limit);
  }
  work_limit = static_cast<int>(most_entries * prefill.head_groups.value());
  entry_limit = static_cast<int>(most_entries);
  workers = std::min(work_limit, kernel_shape.workers);
  // Spans may put long tiles anywhere, and only a wider section keeps them from the finish. A table
  // may scatter a tile's keys, and wants the cache for fewer heads.
  const bool has_only_spans = problem.mask.needs_lists() && problem.mask.table_count == 0;
  ordering_workers = has_only_spans ? 4 * workers : workers;
  if (kernel_shape.keeps_heads_together) ordering_workers = 0;
  split_row_limit = static_cast<int>(room.rows);
  const bool packs_more_heads = batch.queries.tokens <= decode.shape.tokens &&
                                decode.head_groups.value() < prefill.head_groups.value();
  // `kEachWorker` has no counter, so only one round of uneven tiles is sure to be balanced.
  if (problem.pages && batch.size() == 1 && !problem.mask.needs_lists() &&
      tiles * prefill.head_groups.value() <= kernel_shape.workers) {
    planning = Planning::kEachWorker;
  } else if (batch.is_packed() || room.rows > 0 || packs_more_heads) {
    planning = Planning::kPlanner;

    workspace.reserve(entries, most_entries);
    workspace.reserve(split_queries, room.rows / (2 * int64_t{std::max(problem.heads, 1)}));
  }
  const bool is_dynamic = is_planned() ? planning == Planning::kPlanner
                                       : kernel_shape.needs_counter && work_limit > workers &&
                                             !is_static(problem, kernel_shape, *this);
  workspace.reserve(plan, is_dynamic ? 1 : 0);

  const size_t partial_rows = room.rows + extra_partial_rows;
  partials.columns = kernel_shape.partial_columns;
  partials.rows = static_cast<int>(partial_rows);
  workspace.reserve(partials.states, partial_rows * kernel_shape.partial_parts);
  workspace.reserve(partials.accum, partial_rows * kernel_shape.partial_columns);

  if (!problem.mask.needs_lists() || kernel_shape.tiles_in_hand == 0) return;
  const int blocks = kernel_shape.most_blocks(problem);
  lists.block_parts = kernel_shape.block_parts;
  lists.shape = {kernel_shape.block_keys / lists.block_parts, key_alignment,
                 min(blocks, kernel_shape.segment_blocks) * lists.block_parts};
  const size_t count = most_entries * (problem.mask.varies_with_head ? problem.heads : 1);
  workspace.reserve(lists.headers, count);
  workspace.reserve(lists.firsts, count * lists.shape.capacity);
  if (blocks > kernel_shape.segment_blocks)
    workspace.reserve(lists.laters,
                      size_t{1} * workers * kernel_shape.tiles_in_hand * lists.shape.capacity);
}

std::string ScheduleLayout::describe(const AttentionProblem& problem) const {
  const TileShape prefill = tilings[kPrefills].shape;
  std::string description = text("A tile is ", prefill.tokens, " queries of ", prefill.heads(),
                                 " heads by ", block_keys.value(), " keys, taken longest first.");
  if (is_planned()) {
    description += text(" Sequences of up to ", most_decode_queries,
                        " queries take their whole group of heads at once.");
  }
  if (problem.mask.needs_lists()) description += " Each tile lists the blocks that its mask keeps.";
  if (problem.limits_sms()) description += text(" It holds at most ", problem.max_sms, " SMs.");
  if (split_row_limit == 0) return description + " Keys are not split.";
  if (problem.splitting.forced > 0) {
    return text(description, " Keys are split up to ", problem.splitting.forced, " ways.");
  }
  return text(description, " Keys are split as ",
              problem.splitting.is_batch_invariant ? "each sequence's own length" : "the load",
              " calls for.");
}

}  // namespace softfuse
