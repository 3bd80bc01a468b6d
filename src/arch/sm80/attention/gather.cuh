// Fills a shared tile from rows that lie anywhere, and widens FP8 ones. The whole CTA calls it.
#pragma once

#include "arch/cuda/ptx/numbers.cuh"
#include "arch/sm80/ptx/mma.cuh"
#include "arch/sm80/tile/pipeline.cuh"
#include "base/rows.h"

namespace softfuse::sm80 {

// How the rows lie. A vector is what becomes 16 bytes of the tile.
struct RowFormat {
  int row_bytes;  // Of a row, once it is in the tile
  bool is_fp8 = false;
  bool is_vectorized = true;
  int64_t column_stride_bytes = 0;
};

// For a cache whose rows are not aligned. It leaves a vector as a copy would.
__device__ __noinline__ inline void copy_elements(uint32_t vec, const std::byte* source, int count,
                                                  int64_t stride_bytes, bool is_fp8) {
  void* const destination = __cvta_shared_to_generic(vec);
#pragma unroll 1
  for (int i = 0; i < kVecWidth; ++i, source += stride_bytes) {
    if (is_fp8) {
      static_cast<std::byte*>(destination)[i] = i < count ? *source : std::byte{0};
    } else {
      static_cast<uint16_t*>(destination)[i] =
          i < count ? *reinterpret_cast<const uint16_t*>(source) : 0;
    }
  }
}

// Calls `use` with a value of that type, if it is FP8.
SOFTFUSE_DEVICE void with_fp8_type(DType dtype, auto use) {
  if (dtype == DType::kFloat8E4M3) use(Float8E4M3{});
  if (dtype == DType::kFloat8E5M2) use(Float8E5M2{});
  if (dtype == DType::kFloat8E4M3Fnuz) use(Float8E4M3Fnuz{});
}

// Eight FP8 values as pairs of float16, each of which then goes through `finish`.
template <class Stored>
SOFTFUSE_DEVICE uint4 widen_vec(uint2 narrow, auto finish) {
  const auto widen = [&](uint32_t word, int half) {
    // Each value goes to the high byte of a half, where e5m2 is a float16 already.
    uint32_t pair = __byte_perm(word, 0, half == 0 ? 0x1404 : 0x3424);
    if constexpr (std::is_same_v<Stored, Float8E4M3>) {
      constexpr uint32_t kRebias = 0x5C005C00;  // 256
      const uint32_t size = pair >> 1 & 0x3F803F80;
      const uint32_t nan_bit = size + 0x00800080 & 0x40004000;
      pair = ptx::multiply_halves(size | nan_bit | (pair & 0x80008000), kRebias);
    } else if constexpr (std::is_same_v<Stored, Float8E4M3Fnuz>) {
      constexpr uint32_t kRebias = 0x58005800;  // 128
      const uint32_t size = pair >> 1 & 0x3F803F80;
      const uint32_t is_nan = (pair >> 1 & ~(size + 0x3F803F80) & 0x40004000) >> 14;
      pair = ptx::multiply_halves(size | is_nan * 0x7E00 | (pair & 0x80008000), kRebias);
    }
    return finish(pair);
  };
  return {widen(narrow.x, 0), widen(narrow.x, 1), widen(narrow.y, 0), widen(narrow.y, 1)};
}

template <int kThreads, int kRows, int kPanels>
struct Gather {
  using Copier = mma::Copier<kThreads>;
  static constexpr int kPasses = kRows / Copier::kPassRows;
  static constexpr int kWarpPassRows = ptx::kWarpThreads / Copier::kRowThreads;
  static_assert(kPasses * kWarpPassRows <= ptx::kWarpThreads);

  // Each lane finds one of the rows that its warp copies.
  static SOFTFUSE_DEVICE int own_row() {
    return ptx::lane() / kWarpPassRows % kPasses * Copier::kPassRows +
           threadIdx.x / ptx::kWarpThreads * kWarpPassRows + ptx::lane() % kWarpPassRows;
  }

  // Which lane found the row that this one copies in a pass.
  static SOFTFUSE_DEVICE int finder_of(int pass) {
    return pass * kWarpPassRows + ptx::copying_thread() % ptx::kWarpThreads / Copier::kRowThreads;
  }

  // `own` is that row, or null for zeros. The tile starts `first_byte` into the widened rows.
  static SOFTFUSE_DEVICE void start(uint32_t tile, const std::byte* own, int first_byte,
                                    const RowFormat& format) {
    const int byte = first_byte + Copier::byte();
    const auto row_of = [&](int pass) {
      return reinterpret_cast<const std::byte*>(
          __shfl_sync(ptx::kAllLanes, reinterpret_cast<uintptr_t>(own), finder_of(pass)));
    };
    if (!format.is_vectorized) {
#pragma unroll 1
      for (int vec = 0; vec < kPasses * kPanels; ++vec) {
        const std::byte* const row = row_of(vec / kPanels);
        const int column = (byte + vec % kPanels * kPanelRowBytes) / 2;
        copy_elements(Copier::template vec<kRows>(tile, vec / kPanels, vec % kPanels),
                      row + column * format.column_stride_bytes,
                      row ? format.row_bytes / 2 - column : 0, format.column_stride_bytes,
                      format.is_fp8);
      }
      return;
    }
    const auto copy = [&](auto start_copy, int shrink) {
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
        const std::byte* const row = row_of(pass);
#pragma unroll
        for (int panel = 0; panel < kPanels; ++panel) {
          start_copy(Copier::template vec<kRows>(tile, pass, panel),
                     row + byte / shrink + panel * kPanelRowBytes / shrink,
                     (row != nullptr) & (byte + panel * kPanelRowBytes < format.row_bytes));
        }
      }
    };
    format.is_fp8 ? copy([](auto... all) { ptx::cp_async_part<8>(all...); }, 2)
                  : copy([](auto... all) { ptx::cp_async(all...); }, 1);
  }

  // In place, for the vectors that this thread copied. All formats fit both types exactly.
  template <class Element, class Stored>
  static SOFTFUSE_DEVICE void widen(uint32_t tile) {
#pragma unroll 1
    for (int panel = 0; panel < kPanels; ++panel) {
      uint2 narrow[kPasses];
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
        narrow[pass] = *static_cast<const uint2*>(
            __cvta_shared_to_generic(Copier::template vec<kRows>(tile, pass, panel)));
      }
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
        ptx::store_shared(Copier::template vec<kRows>(tile, pass, panel),
                          widen_vec<Stored>(narrow[pass], [](uint32_t halves) {
                            if constexpr (std::is_same_v<Element, Float16>) return halves;
                            return ptx::pack<BFloat16>(ptx::unpack<Float16>(halves, 0),
                                                       ptx::unpack<Float16>(halves, 1));
                          }));
      }
    }
  }
};

}  // namespace softfuse::sm80
