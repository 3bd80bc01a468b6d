// What one CPU thread does with one tile of a GEMM, which is 256 rows of one panel (base/matrix.h),
// or with one item of a divergence.
#pragma once

#include "arch/cpu/isa.h"
#include "ops/vocab/back_end.h"

namespace softfuse::vocab {

// Each is compiled in a file of its own.
template <cpu::Isa kIsa>
void multiply_tile(const Gemm& gemm, const GemmTiling& tiling, GemmTile tile);
template <cpu::Isa kIsa>
void compare_logits(const CompareLogits& kernel, int item);

}  // namespace softfuse::vocab
