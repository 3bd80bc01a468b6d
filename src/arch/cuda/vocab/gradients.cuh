// The epilogue of the GEMMs that give the gradients of the hidden states and the weight.
#pragma once

#include "arch/cuda/ptx/copy.cuh"
#include "arch/cuda/tile/store.cuh"
#include "ops/vocab/gemms.h"

namespace softfuse::vocab {

struct GradientEpilogue : GradientGemm {
  explicit GradientEpilogue(const GradientGemm& gemm)
      : GradientGemm(gemm),
        is_vectorized(out.rows.first.width % kVecWidth == 0 && out.rows.first.moves_whole(0) &&
                      out.rows.stride_bytes[0] % 16 == 0) {}

  template <class Config, int kColumns>
  SOFTFUSE_DEVICE void finish(tile::Accumulator<kColumns>& result, GemmTile place,
                              auto& staging) const {
    if constexpr (Config::kTransposesLeft && !Config::kHasPlanes) {
      if (!sums) return round<typename Config::Element>(result, place, staging);
    }
    adds ? sum<true>(result, place) : sum<false>(result, place);
  }

  // A launch adds to each sum once, so the order of the additions is that of the launches.
  template <bool kAdds, int kColumns>
  SOFTFUSE_DEVICE void sum(const tile::Accumulator<kColumns>& result, GemmTile place) const {
    const int first = place.column + fragment_first_column(ptx::lane());
    for (int own = 0; own < tile::kThreadRows; ++own) {
      const int row = place.row + fragment_row(ptx::lane(), own);
      const float factor = row_factors ? row_factors[row] : 1;
      float* const values = sums.row(place.split, row) + first;
#pragma unroll
      for (int i = 2 * own; i < result.kCount; i += 4) {
        if (element_column(i) >= sums.pitch - place.column) continue;
        const float2 pair{result.values[i] * factor, result.values[i + 1] * factor};
        auto* const address = reinterpret_cast<float2*>(values + element_column(i));
        kAdds ? ptx::add_to_global(address, pair) : __stcg(address, pair);
      }
    }
  }

  template <class Element, int kColumns>
  SOFTFUSE_DEVICE void round(const tile::Accumulator<kColumns>& result, GemmTile place,
                             auto& staging) const {
    const float factor = *unit;
    const int own_row = place.row + ptx::lane() % kWarpRows;
    const auto own_address =
        reinterpret_cast<uintptr_t>(own_row < shape.rows.limit ? out[own_row].data : nullptr);
    const int64_t stride_bytes = out.rows.first.stride_bytes[0];
#pragma unroll
    for (int first = 0; first < kColumns; first += kPanelColumns) {
      const int column = place.column + first;
      staging.fill(result, first, {factor, factor}, ptx::pack<Element>);
      const int count = min(shape.columns - column, kColumns - first);
      staging.copy(0, count, false, is_vectorized, stride_bytes, [&](int row) {
        auto* const address =
            reinterpret_cast<std::byte*>(__shfl_sync(ptx::kAllLanes, own_address, row));
        return address ? address + column * stride_bytes : nullptr;
      });
    }
  }

  bool is_vectorized;
};

}  // namespace softfuse::vocab
