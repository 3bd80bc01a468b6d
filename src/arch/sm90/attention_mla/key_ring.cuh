// The pipeline of keys. Shared memory holds only two and a half blocks, so a stage is a slice of a
// block's columns, which is refilled as soon as its own GEMMs are done.
#pragma once

#include "arch/sm90/attention_mla/variants.h"
#include "arch/sm90/tile/pipeline.cuh"
#include "arch/sm90/tile/shared_tile.cuh"

namespace softfuse::sm90::mla {

// Each has half of the columns of the output.
inline constexpr int kValueParts = 2;

// A block's first two slices have the latents of one value warpgroup each. The last has the rotary
// columns, and once Q K^T is done with them, the block's P.
inline constexpr int kSlices = 3;
inline constexpr int kRotary = kSlices - 1;
inline constexpr int kSliceGroups = kLatents / kValueParts / kGroupColumns;
inline constexpr int kLatentStages = 5;
inline constexpr int kRotaryStages = 2;

constexpr int groups_of(int slice) { return slice == kRotary ? 1 : kSliceGroups; }
constexpr Range columns_of(int slice, int group) {
  const int first = (slice * kSliceGroups + group) * kGroupColumns;
  return slice == kRotary ? Range{kLatents, kDim} : Range{first, first + kGroupColumns};
}

using KeyPipeline = tile::Pipeline<kLatentStages + kRotaryStages>;

// One warp's place in the pipeline.
class KeyRing {
 public:
  SOFTFUSE_DEVICE KeyPipeline::State operator[](int slice) const {
    if (slice == kRotary) return {kLatentStages + rotary().index, rotary().phase};
    return latents(slice);
  }

  SOFTFUSE_DEVICE KeyPipeline::State latents(int slice) const {
    const auto state = tile::PipelineState<kLatentStages>::after(blocks_ * kRotary + slice);
    return {state.index, state.phase};
  }

  SOFTFUSE_DEVICE tile::PipelineState<kRotaryStages> rotary() const {
    return tile::PipelineState<kRotaryStages>::after(blocks_);
  }

  SOFTFUSE_DEVICE void advance() { blocks_ = blocks_ + 1 == kPeriod ? 0 : blocks_ + 1; }

 private:
  static constexpr uint32_t kPeriod = 2 * kLatentStages * kRotaryStages;  // Of stages and phases

  uint32_t blocks_ = 0;
};

inline constexpr int kPanelBytes = kBlockKeys * kPanelRowBytes;

template <class Element>
struct KeyStages {
  using Group = tile::SharedTile<Element, kBlockKeys, kGroupColumns>;

  SOFTFUSE_DEVICE uint32_t address(KeyRing ring, int slice, int group) const {
    return slice == kRotary ? rotary[ring.rotary().index].address()
                            : latents[ring[slice].index][group].address();
  }

  // Where FP8 rows wait to be widened: in their group's last panel, without a swizzle.
  SOFTFUSE_DEVICE uint32_t narrow_address(KeyRing ring, int slice, int group) const {
    return address(ring, slice, group) + (slice == kRotary ? 0 : kPanelBytes);
  }

  Group latents[kLatentStages][kSliceGroups];
  tile::SharedTile<Element, kBlockKeys, kDim - kLatents> rotary[kRotaryStages];
};

}  // namespace softfuse::sm90::mla
