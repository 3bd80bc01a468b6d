// The shared memory that a pipeline of copies takes.
#pragma once

#include "arch/cuda/tile/fragment_map.h"
#include "arch/sm80/target.h"
#include "base/hardware.h"

namespace softfuse::mma {

// Wide rows come in slices of two panels, and their results in parts of four.
inline constexpr int kSlicePanels = 2;
inline constexpr int kPartPanels = 4;
inline constexpr int kSliceBytes = kSlicePanels * kPanelRowBytes;
inline constexpr int kPartBytes = kPartPanels * kPanelRowBytes;
// Shared memory starts with this much for what is not a tile.
inline constexpr int kHeaderBytes = kSwizzleAtomBytes;

struct Footprint {
  SOFTFUSE_INLINE constexpr int bytes(int stages) const {
    return fixed_bytes + stages * stage_bytes;
  }
  constexpr int least_bytes() const { return bytes(min_stages); }

  int fixed_bytes;
  int stage_bytes;
  int max_ctas;  // As many as an SM's registers hold
  int min_stages = kMinStages;
  int max_stages = kMaxStages;
};

}  // namespace softfuse::mma
