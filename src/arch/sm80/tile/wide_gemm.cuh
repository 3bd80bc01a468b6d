// The GEMMs of wide rows, which come in slices and give their results in parts.
#pragma once

#include "arch/sm80/tile/gemm.cuh"
#include "arch/sm80/tile/stages.h"

namespace softfuse::mma {

// These two leave out the half that lies past `row_bytes`.
template <Arithmetic kArithmetic, bool kIsTransposed = false>
SOFTFUSE_DEVICE void add_slice_gemm(auto& sums, auto left, auto right, int row_bytes) {
#pragma unroll 1
  for (int panel = 0; panel < kSlicePanels && panel * kPanelRowBytes < row_bytes; ++panel) {
    add_tile_gemm<kArithmetic, 1, Along::kDepth, Along::kDepth, kIsTransposed>(
        sums, left.from_panel(panel), right.from_panel(panel));
  }
}

template <Arithmetic kArithmetic>
SOFTFUSE_DEVICE void add_part_gemm(auto& sums, auto left, auto right, int row_bytes) {
  add_gemm<kArithmetic, 0, kSlicePanels>(sums, left, right);
  if (row_bytes > kSliceBytes) add_gemm<kArithmetic, kSlicePanels, kSlicePanels>(sums, left, right);
}

}  // namespace softfuse::mma
