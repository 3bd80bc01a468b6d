// Whole-tile GEMMs of a warpgroup. Each call starts one group of wgmma and returns at once; the
// result and an A operand in registers belong to the hardware until `finish` returns.
#pragma once

#include "arch/cuda/tile/fragment.cuh"
#include "arch/sm90/tile/shared_tile.cuh"

namespace softfuse::tile {

// result = a b^T, plus the old result if `add`, for `a` in registers or in shared memory.
template <class Element, int kColumns, int kDepth>
SOFTFUSE_DEVICE void start_gemm_transposed(Accumulator<kColumns>& result, const auto& a,
                                           const SharedTile<Element, kColumns, kDepth>& b,
                                           bool add = false) {
  using Mma = ptx::Wgmma<std::conditional_t<sizeof(Element) == 2, Element, float>, kColumns, false>;
  const auto& left = a.operand();
  const auto right = b.operand();
#pragma unroll
  for (int k = 0; k < kDepth; k += ptx::kMmaDepth * 2 / sizeof(Element)) {
    Mma::issue(result.values, left.columns_from(k), right.columns_from(k), add || k > 0);
  }
  ptx::wgmma_commit();
}

// result = a b, plus the old result if `add`.
template <class Element, int kColumns, int kDepth>
SOFTFUSE_DEVICE void start_gemm(Accumulator<kColumns>& result, const auto& a,
                                const SharedTile<Element, kDepth, kColumns>& b, bool add) {
  const auto& left = a.operand();
  const auto right = b.operand();
#pragma unroll
  for (int k = 0; k < kDepth; k += ptx::kMmaDepth) {
    ptx::Wgmma<Element, kColumns, true>::issue(result.values, left.columns_from(k),
                                               right.rows_from(k), add || k > 0);
  }
  ptx::wgmma_commit();
}

// Before a run of GEMMs into these results.
template <class... Result>
SOFTFUSE_DEVICE void prepare(Result&... results) {
  (ptx::fence_operand(results.values), ...);
  ptx::wgmma_fence();
}

// `kStartedSince` GEMMs were started after this one, and may go on.
template <int kStartedSince, int kColumns>
SOFTFUSE_DEVICE void finish(Accumulator<kColumns>& result) {
  ptx::wgmma_wait<kStartedSince>();
  ptx::fence_operand(result.values);
}

}  // namespace softfuse::tile
