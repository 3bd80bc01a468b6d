// What one CPU thread does with one tile of a product: 256 rows of one panel.
#pragma once

#include "arch/cpu/isa.h"
#include "ops/vocab/gemms.h"

namespace softfuse::loss {

// Each is compiled in a file of its own.
template <cpu::Isa kIsa>
struct CpuKernel {
  static void run(const ForwardProduct& product, const ProductTiling& tiling, ProductTile tile);
  static void run(const BackwardProduct& product, const ProductTiling& tiling, ProductTile tile);
  static void run(const GradientProduct& product, const ProductTiling& tiling, ProductTile tile);
};

}  // namespace softfuse::loss
