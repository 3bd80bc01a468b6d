// The epilogue of the GEMMs that give the gradients of the hidden states and the weight.
#pragma once

#include "arch/cuda/ptx/copy.cuh"
#include "arch/cuda/tile/store.cuh"
#include "arch/cuda/vocab/running_sums.cuh"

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
      if (!sums) {
        if (complete(result, place)) round<typename Config::Element>(result, place, staging);
        return;
      }
    }
    sum(result, place);
  }

  // Scales the result and adds the running sums. False if it has gone back to them.
  template <int kColumns>
  SOFTFUSE_DEVICE bool complete(tile::Accumulator<kColumns>& result, GemmTile place) const {
    result.update([factor = *unit](float sum, int, int) { return sum * factor; });
    const RunningTile<kColumns> earlier(*this, place);
    if (running.factor) earlier.add_to(result, *running.factor);
    if (running.continue_after) earlier.put(result);
    return !running.continue_after;
  }

  // A launch adds to each sum once, so the order of the additions is that of the launches.
  template <int kColumns>
  SOFTFUSE_DEVICE void sum(const tile::Accumulator<kColumns>& result, GemmTile place) const {
    const int lane = ptx::opaque(ptx::lane());
    const int first = place.column + fragment_first_column(lane);
    for (int own = 0; own < tile::kThreadRows; ++own) {
      const int row = place.row + fragment_row(lane, own);
      const float factor = row_factors ? row_factors[row] : 1;
      float* const values = sums.row(place.split, row) + first;
#pragma unroll
      for (int i = 2 * own; i < result.kCount; i += 4) {
        if (element_column(i) >= sums.pitch - place.column) continue;
        const float2 pair{result.values[i] * factor, result.values[i + 1] * factor};
        auto* const address = reinterpret_cast<float2*>(values + element_column(i));
        adds ? ptx::add_to_global(address, pair) : __stcg(address, pair);
      }
    }
  }

  template <class Element, int kColumns>
  SOFTFUSE_DEVICE void round(const tile::Accumulator<kColumns>& result, GemmTile place,
                             auto& staging) const {
    const int row = place.row + tile::lane_row();
    std::byte* const start = row < shape.rows.limit ? out[row].data : nullptr;
    const int64_t stride_bytes = out.rows.first.stride_bytes[0];
#pragma unroll
    for (int first = 0; first < kColumns; first += kPanelColumns) {
      const int column = place.column + first;
      staging.fill(result, first, {1, 1}, ptx::pack<Element>);
      const int count = min(shape.columns - column, kColumns - first);
      staging.copy(0, count, false, is_vectorized, stride_bytes,
                   start ? start + column * stride_bytes : nullptr);
    }
  }

  bool is_vectorized;
};

}  // namespace softfuse::vocab
