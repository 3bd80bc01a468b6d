// Emulates the header of this name under src/arch/cdna/replacements/.
#pragma once

#include "arch/cuda/grid.cuh"
#include "machine/gpu.h"

namespace softfuse::cuda {

template <auto kKernel>
void launch(const Launch& shape, const auto& params) {
  if (shape.threads % emulator::kLanes != 0) throw emulator::Fault("a CTA must be whole waves");
  emulator::launch_grid({shape.ctas, shape.threads, shape.shared_bytes}, [&] { kKernel(params); });
}

}  // namespace softfuse::cuda
