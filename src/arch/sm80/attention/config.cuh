// What one forward kernel knows when it is compiled.
#pragma once

#include "arch/cuda/attention/work_tile.cuh"
#include "arch/cuda/tile/store.cuh"
#include "arch/sm80/attention/params.h"

namespace softfuse::sm80 {

template <class Kv, Arithmetic kArithmetic_, int kVariant, Scores kScores_>
struct ForwardConfig : Kv {
  static constexpr Arithmetic kArithmetic = kArithmetic_;
  using Input = OperandOf<kArithmetic>;
  static constexpr Scores kScores = kScores_;

  static constexpr ForwardShape kShape = kVariants[kVariant].shape.for_scores(kScores);
  static constexpr bool kIsWide = kShape.is_wide();
  static constexpr int kThreads = kShape.warps * ptx::kWarpThreads;
  static constexpr int kRows = kShape.rows();
  static constexpr int kMTiles = kShape.m_tiles;
  static constexpr int kBlockKeys = kShape.block_keys;
  static constexpr int kBlockParts = 1;
  static constexpr bool kLists = has_lists(kScores);
  static constexpr int kSegmentBlocks = kShape.segment_blocks();
  static constexpr int kKeyPanels = kIsWide ? mma::kSlicePanels : kShape.key_bytes / kPanelRowBytes;
  static constexpr int kValuePanels = kShape.value_bytes / kPanelRowBytes;
  static constexpr int kOwnColumns = kShape.value_bytes / sizeof(Input);
  static constexpr mma::Footprint kFootprint = kShape.footprint();
  static_assert(!kIsWide || kShape.value_bytes == mma::kPartBytes);
  static_assert(kFootprint.least_bytes() <= mma::kMinCtaBytes);
  // A panel of the queries, and later of the result, passes through a stage.
  static_assert(!kShape.holds_queries || kRows * kPanelRowBytes <= kFootprint.stage_bytes);

  using Staging = tile::Staging<Input, kPanelRowBytes / sizeof(Input)>;

  // A short block lies at the end of its columns.
  static SOFTFUSE_DEVICE int first_key_of(Range block) { return block.end - kBlockKeys; }
};

struct WorkTile : cuda::WorkTile {
  // The KV head's row for the sequence's first key, or on page 0.
  const std::byte* key_origin;
  const std::byte* value_origin;
};

}  // namespace softfuse::sm80
