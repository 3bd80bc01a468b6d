// How many stages a pipeline of copies gets, from the shared memory that a device really has.
#pragma once

#include "arch/sm80/tile/stages.h"
#include "base/errors.h"

namespace softfuse::mma {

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
