// Fills a shared tile from FP8 rows with scales of their own. The whole CTA calls it.
//
// Eight FP8 values take half of the vector that they will fill, so their scale is copied into the
// other half. Nothing then waits for memory, and nothing is looked up twice.
#pragma once

#include "arch/sm80/attention/gather.cuh"
#include "ops/kv_cache/pages.h"

namespace softfuse::sm80 {

template <int kThreads, int kRows, int kPanels>
struct ScaledGather {
  using Rows = Gather<kThreads, kRows, kPanels>;
  using Copier = typename Rows::Copier;

  struct Source {
    const View<4>& cache;
    const ScaledRows& scaled;
    int kv_head;
    int columns;
    // FP8 rows are whole vectors at multiples of 4 bytes, and the others at multiples of 16.
    bool is_vectorized;
  };

  // `own` is the place of `Rows::own_row()`, or on kNoPage for zeros.
  static SOFTFUSE_DEVICE void start(uint32_t tile, KeyPlace own, int first_byte,
                                    const Source& source) {
#pragma unroll 1
    for (int pass = 0; pass < Rows::kPasses; ++pass) {
      const KeyPlace place{__shfl_sync(ptx::kAllLanes, own.page, Rows::finder_of(pass)),
                           __shfl_sync(ptx::kAllLanes, own.slot, Rows::finder_of(pass))};
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
        start_vec(Copier::template vec<kRows>(tile, pass, panel), place,
                  column_of(first_byte, panel), source);
      }
    }
  }

  // In place, for the vectors that this thread copied.
  template <class Element, class Stored>
  static SOFTFUSE_DEVICE void dequantise(uint32_t tile, int first_byte, int fp8_columns) {
#pragma unroll 1
    for (int panel = 0; panel < kPanels && column_of(first_byte, panel) < fp8_columns; ++panel) {
#pragma unroll
      for (int pass = 0; pass < Rows::kPasses; ++pass) {
        const uint32_t vec = Copier::template vec<kRows>(tile, pass, panel);
        const uint4 words = ptx::load_shared(vec);
        const auto scale = bits_as<float>(words.z);
        ptx::store_shared(vec, widen_vec<Stored>({words.x, words.y}, [=](uint32_t halves) {
                            return ptx::pack<Element>(ptx::unpack<Float16>(halves, 0) * scale,
                                                      ptx::unpack<Float16>(halves, 1) * scale);
                          }));
      }
    }
  }

 private:
  static SOFTFUSE_DEVICE int column_of(int first_byte, int panel) {
    return (first_byte + panel * kPanelRowBytes + Copier::byte()) / 2;
  }

  static SOFTFUSE_DEVICE void start_vec(uint32_t vec, KeyPlace place, int column,
                                        const Source& source) {
    const ScaledRows& scaled = source.scaled;
    const bool is_fp8 = column < scaled.fp8_columns;
    const bool is_live = place.page != kNoPage && column < source.columns;
    const std::byte* const first =
        is_fp8
            ? source.cache.at(place.page, place.slot, source.kv_head, column)
            : scaled.rope.at(place.page, place.slot, source.kv_head, column - scaled.fp8_columns);
    if (!source.is_vectorized) [[unlikely]] {
      const int end = is_fp8 ? scaled.fp8_columns : source.columns;
      copy_elements(vec, first, is_live ? end - column : 0,
                    is_fp8 ? source.cache.stride_bytes[3] : scaled.rope.stride_bytes[3], is_fp8);
    } else if (is_fp8) {
      ptx::cp_async_part<4>(vec, first, is_live);
      ptx::cp_async_part<4>(vec + 4, first + 4, is_live);
    } else {
      ptx::cp_async(vec, first, is_live);
    }
    if (is_fp8)
      ptx::cp_async_part<4>(vec + kVecWidth, scaled.scales.at(place, source.kv_head, column),
                            is_live);
  }
};

}  // namespace softfuse::sm80
