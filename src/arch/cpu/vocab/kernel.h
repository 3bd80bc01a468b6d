// What one CPU thread does with one tile of a GEMM: 256 rows of one panel (base/matrix.h).
#pragma once

#include "arch/cpu/isa.h"
#include "ops/vocab/gemms.h"

namespace softfuse::vocab {

// Each is compiled in a file of its own.
template <cpu::Isa kIsa>
struct CpuKernel {
  static void run(const ForwardGemm& gemm, const GemmTiling& tiling, GemmTile tile);
  static void run(const BackwardGemm& gemm, const GemmTiling& tiling, GemmTile tile);
  static void run(const GradientGemm& gemm, const GemmTiling& tiling, GemmTile tile);
};

}  // namespace softfuse::vocab
