// How many KV splits a sequence gets, so that few sequences can fill many workers.
#pragma once

#include "ops/attention/schedule/schedule.h"

namespace softfuse {

// What a sequence asks of the workers.
struct Demand {
  Demand() = default;
  SOFTFUSE_INLINE Demand(const Sequence& sequence, const Schedule& schedule, Band band)
      : queries(sequence.queries.size()),
        queue(queries <= schedule.most_decode_queries ? kDecodes : kPrefills) {
    const Tiling& tiling = schedule.tilings[queue];
    const int tokens = min(queries, tiling.shape.tokens);
    tiles = tiling.tiles_along(sequence);
    head_groups = tiling.head_groups.value();
    tile_rows = tokens << tiling.shape.heads_log2;
    const int64_t widest = int64_t{band.left} + band.right + tokens;
    const int keys = static_cast<int>(min<int64_t>(sequence.keys.size(), widest));
    blocks = max(schedule.block_keys.quotient_up(keys), 1);
  }

  int queries = 0;
  Queue queue = kPrefills;
  int tiles = 0;
  int head_groups = 0;
  int tile_rows = 0;
  int blocks = 0;  // No tile has more.
};

// What a batch asks of them. These are integers, so the order of summing changes nothing.
struct Load {
  SOFTFUSE_INLINE void add(const Demand& demand) {
    const int tiles = demand.tiles * demand.head_groups;
    const int64_t blocks = int64_t{tiles} * demand.blocks;
    *this += demand.queue == kDecodes ? Load{0, blocks, 0, tiles} : Load{blocks, 0, tiles, 0};
  }

  SOFTFUSE_INLINE void operator+=(const Load& other) {
    prefill_blocks += other.prefill_blocks;
    decode_blocks += other.decode_blocks;
    prefill_tiles += other.prefill_tiles;
    decode_tiles += other.decode_tiles;
  }

  int64_t prefill_blocks = 0;
  int64_t decode_blocks = 0;
  int prefill_tiles = 0;
  int decode_tiles = 0;
};

// Left to itself, the rule makes at most this many splits for each worker and queue.
inline constexpr int kMaxSplitsPerWorker = 8;
inline constexpr int kMaxInvariantSplits = 16;
// Shorter splits of a prefill cost more to store and combine than they save.
inline constexpr int kMinPrefillBlocks = 4;
// Nor is combining worthwhile if no tile can have this many, or half as many for a few decodes.
inline constexpr int kMinSplitBlocks = 8;

// `tiles` are those that are split alike.
SOFTFUSE_INLINE int most_useful_splits(const Demand& demand, int tiles, const Schedule& schedule) {
  if (demand.queue == kPrefills) {
    // A split's keys take longer as there are fewer splits, and all tiles' partial rows as there
    // are more. The sum is least where the two are equal.
    constexpr float kKeysPerPartialTile = 4.5F;
    const float keys =
        static_cast<float>(demand.blocks) * static_cast<float>(schedule.block_keys.value());
    const float best = sqrtf(keys / (kKeysPerPartialTile * static_cast<float>(tiles)));
    // NOLINTNEXTLINE(bugprone-incorrect-roundings): a root is never negative.
    return min(demand.blocks / kMinPrefillBlocks, static_cast<int>(best + 0.5F));
  }
  // A block is worth a split of its own while the partial rows are far smaller, or while the
  // combine loads all splits at once.
  constexpr int kFewRows = 16;
  if (demand.tile_rows <= kFewRows) return demand.blocks;
  return max(demand.blocks / 2, min(demand.blocks, Partials::kSplitsAtOnce));
}

SOFTFUSE_INLINE int count_splits(const Demand& demand, const Load& load, const Schedule& schedule,
                                 Splitting splitting) {
  if (schedule.split_row_limit == 0 || demand.queries == 0) return 1;
  if (splitting.forced > 0) return min(splitting.forced, demand.blocks);
  if (splitting.is_batch_invariant) {
    const int most = demand.queries == 1 ? kMaxInvariantSplits : 1;
    return clamp(demand.blocks / kMinPrefillBlocks, 1, most);
  }

  // A share is one worker's part of the load. Decodes must fill the memory system by themselves.
  const bool is_decode = demand.queue == kDecodes;
  const auto workers = static_cast<float>(schedule.workers);
  const float share =
      static_cast<float>(load.decode_blocks + (is_decode ? 0 : load.prefill_blocks)) / workers;
  const float shares = static_cast<float>(demand.blocks) / share;

  // Few tiles are cut so that each worker gets one split. Many cannot be cut that evenly, so they
  // are cut finer, and the last splits keep the other workers waiting for less time.
  const int tiles = load.decode_tiles + (is_decode ? 0 : load.prefill_tiles);
  float splits_per_share = 1;
  if (tiles > schedule.workers / 2 && is_decode) {
    // Half of the workers can use all of the memory bandwidth, so such a last round needs no help.
    const bool ends_well = (tiles - 1) % schedule.workers >= schedule.workers / 2;
    const float finest = kMaxSplitsPerWorker * (ends_well ? 0.5F : 1);
    if (!ends_well || shares > 1.25F) splits_per_share = clamp(floorf(share / 6), 1.0F, finest);
  } else if (tiles > schedule.workers / 2) {
    // A prefill's partial rows are large, so it is cut only if it would outlast the rest.
    splits_per_share = shares > 1.25F ? 2 : 0;
  }
  const int queues = load.decode_blocks > 0 && load.prefill_blocks > 0 ? 2 : 1;
  const float room = static_cast<float>(schedule.split_row_limit) /
                     (workers * static_cast<float>(queues * demand.tile_rows));
  const auto splits = static_cast<int>(shares * min(splits_per_share, room));
  const int alike = tiles > schedule.workers / 2 ? 1 : tiles;
  return max(min(splits, most_useful_splits(demand, alike, schedule)), 1);
}

}  // namespace softfuse
