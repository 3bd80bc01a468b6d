// How many stages a pipeline of copies gets, from the shared memory that a device really has.
#pragma once

#include "arch/cuda/tile/fragment_map.h"
#include "arch/sm80/target.h"
#include "base/errors.h"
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

struct Occupancy {
  int ctas;  // On each SM
  int stages;
};

// Another CTA hides more than another stage does.
inline Occupancy fit(const Footprint& footprint, SharedMemory shared) {
  for (int ctas = footprint.max_ctas; ctas > 0; --ctas) {
    const int room = min(shared.cta_bytes, shared.sm_bytes / ctas - kReservedSharedBytes);
    const int stages = (room - footprint.fixed_bytes) / footprint.stage_bytes;
    if (stages >= footprint.min_stages) return {ctas, min(stages, footprint.max_stages)};
  }
  fail("this GPU gives a CTA ", shared.cta_bytes, " bytes of shared memory; this kernel needs ",
       footprint.least_bytes());
}

}  // namespace softfuse::mma
