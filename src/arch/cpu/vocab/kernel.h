// What one CPU thread does with one tile of a GEMM: 256 rows of one panel (base/matrix.h).
#pragma once

#include "arch/cpu/isa.h"
#include "ops/vocab/back_end.h"

namespace softfuse::vocab {

// Each is compiled in a file of its own.
template <cpu::Isa kIsa>
void multiply_tile(const Gemm& gemm, const GemmTiling& tiling, GemmTile tile);

}  // namespace softfuse::vocab
