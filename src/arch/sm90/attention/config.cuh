// A forward kernel's types and constants, from its row of variants.h.
#pragma once

#include "arch/sm90/attention/work_tile.cuh"
#include "arch/sm90/tile/store.cuh"
#include "arch/sm90/tile/tf32.cuh"

namespace softfuse::sm90 {

struct NoStaging {
  static SOFTFUSE_DEVICE void wait_until_sent() {}
};

// The producer adds the sinks, which the consumers would be slow to find.
struct WorkTileWithSinks : WorkTile {
  float sinks[ptx::kWgmmaRows];  // For each head
};

// `Kv` is one of sources/.
template <class Kv, class Input_, int kVariant, Scores kScores_>
struct ForwardConfig : Kv, StoresByTma {
  using Input = Input_;  // Of q
  using Element = typename Kv::template Operand<Input>;
  static constexpr bool kIsTf32 = std::is_same_v<Input, float>;
  static constexpr ForwardShape kShape = kVariants[kVariant].shape.for_scores(kScores_);
  static constexpr Scores kScores = kScores_;
  static constexpr bool kLists = has_lists(kScores);
  static constexpr bool kStagesBias = kScores == Scores::kBiased;
  static constexpr bool kLoadsValues = true;  // Otherwise the keys that it has loaded hold them.

  // With larger head dims, the GEMMs hide the softmax anyway.
  static constexpr bool kSkipsEmptyColumns = kShape.dim <= 192;

  // Once the queries are in registers, results can leave through their stage. That makes room for
  // more FP8 rows on their way.
  static constexpr bool kStagesInQueryTile = Kv::kKvBytes == 1 && kShape.queries_in_registers;

  static constexpr int kConsumers = kShape.consumers;
  static constexpr int kRowGroups = kShape.row_groups();
  static constexpr int kOwnColumns = kShape.dim_v / kShape.value_parts;
  static constexpr int kBlockKeys = kShape.block_keys;
  static constexpr int kBlockParts = kShape.block_parts(kScores);
  static constexpr int kWarpgroups = Kv::kProducerWarpgroups + kConsumers;
  static constexpr int kThreads = kWarpgroups * ptx::kWarpgroupThreads;
  static constexpr int kLaunchRegisters = 65536 / kThreads / 8 * 8;
  // Gathering wide rows takes most.
  static constexpr int kSpareRegisters = kShape.value_parts > 1 ? 16 : Kv::kExtraRegisters;
  static constexpr int kProducerRegisters = kConsumers == 2 ? 40 + 2 * kSpareRegisters : 32;
  // They share the rest: asking for more than the CTA was given deadlocks.
  static constexpr int kConsumerRegisters =
      (kLaunchRegisters * kWarpgroups - Kv::kProducerWarpgroups * kProducerRegisters) / kConsumers /
      8 * 8;

  // An elected lane computes in uniform registers. Ordinary ones are quicker, if there are enough.
  static constexpr bool kSchedulesInLane = Kv::kIsPaged && Kv::kKvBytes > 1 && kConsumers == 2;

  using QueryTile = tile::SharedTile<Element, ptx::kWgmmaRows, kShape.dim>;
  using KeyTile = tile::SharedTile<Element, kBlockKeys, kShape.dim>;
  using ValueTile = std::conditional_t<kIsTf32, tile::TransposedTile<kBlockKeys, kShape.dim_v>,
                                       tile::SharedTile<Element, kBlockKeys, kShape.dim_v>>;
  using Staging =
      std::conditional_t<kIsTf32, NoStaging, tile::TmaStaging<Input, kShape.staged_columns>>;

  static constexpr int kWorkStages = sm90::kWorkStages;

  // The producer gets to a lone stage only just before its queries, from memory, are needed.
  static constexpr bool kPrefetchesQueries =
      kShape.query_stages == 1 && !(Kv::kIsPaged && kShape.queries_in_registers);

  // The next tile is fetched when this many blocks are left to load, which hides the latency.
  // A tile that is not whole may have a next segment to list.
  static SOFTFUSE_DEVICE int blocks_ahead(const Work& work) {
    return !work.blocks.is_listed<kLists>() ? 2 : work.is_partial ? 16 : 3;
  }

  static SOFTFUSE_DEVICE float sink(const cuda::WorkTile& work, int head_in_tile) {
    return static_cast<const WorkTileWithSinks&>(work).sinks[head_in_tile];
  }

  static SOFTFUSE_DEVICE int first_row_of(int warp, int rotation) {
    const int row = warp * kWarpRows + rotation * ptx::kWgmmaRows;
    return row < kRowGroups * ptx::kWgmmaRows ? row : row - kRowGroups * ptx::kWgmmaRows;
  }

  // Of a page's map, for rows of this many columns.
  static SOFTFUSE_DEVICE constexpr int box_columns(int columns) {
    return Kv::kWidens ? fp8_panel_columns(columns) : KeyTile::kPanelColumns;
  }

  // The key in a block's first column, whether or not the block is that long. It ends in the last
  // column or, if it is paged, with a whole span there.
  static SOFTFUSE_DEVICE int first_key_of(Range block) {
    return block.end - kBlockKeys + (Kv::kIsPaged ? -block.end & (kSpanKeys - 1) : 0);
  }
};

}  // namespace softfuse::sm90
