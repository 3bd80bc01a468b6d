// A warp's GEMMs, from swizzled shared tiles into accumulators. An M tile is 16 of its rows.
#pragma once

#include "arch/cuda/tile/fragment.cuh"
#include "arch/sm80/ptx/mma.cuh"
#include "arch/sm80/tile/shared_tile.cuh"
#include "base/arithmetic.h"
#include "base/gemm_shape.h"

namespace softfuse::mma {

// Whether a warp must take part in a GEMM, given whether it needs the result.
SOFTFUSE_DEVICE bool must_multiply(bool needs_result) { return needs_result; }

// Four registers of an operand, as the tensor cores want them. A float32 is two TF32 numbers.
template <Arithmetic kArithmetic>
struct Factor {
  SOFTFUSE_DEVICE void prepare() {
    if constexpr (std::is_same_v<OperandOf<kArithmetic>, float>) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const auto value = bits_as<float>(high[i]);
        high[i] = ptx::round_to_tf32(value);
        low[i] = bits_as<uint32_t>(value - bits_as<float>(high[i]));
      }
    }
  }

  uint32_t high[4];
  uint32_t low[4];
};

// 16 columns of an M tile. With `kIsTransposed`, it has the bits of right x left.
template <Arithmetic kArithmetic, bool kIsTransposed = false>
SOFTFUSE_DEVICE void add_16x16(float* sums, const Factor<kArithmetic>& left,
                               const Factor<kArithmetic>& right) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    if constexpr (kArithmetic == Arithmetic::kFp32) {
      // Tensor cores truncate as they add, so they get no long sum.
      float terms[4] = {};
      if (!kIsTransposed) ptx::mma_sync<float>(terms, left.low, right.high + 2 * half);
      ptx::mma_sync<float>(terms, left.high, right.low + 2 * half);
      if (kIsTransposed) ptx::mma_sync<float>(terms, left.low, right.high + 2 * half);
      ptx::mma_sync<float>(terms, left.high, right.high + 2 * half);
#pragma unroll
      for (int i = 0; i < 4; ++i) sums[4 * half + i] += terms[i];
    } else {
      ptx::mma_sync<OperandOf<kArithmetic>>(sums + 4 * half, left.high, right.high + 2 * half);
    }
  }
}

// sums += left right^T over whole panels of depth, or with either tile lying the other way. `left`
// starts at the warp's first row of the result. Floats must run along the depth.
template <Arithmetic kArithmetic, int kPanels, Along kLeft = Along::kDepth,
          Along kRight = Along::kDepth, bool kIsTransposed = false, int kMTiles, int kColumns>
SOFTFUSE_DEVICE void add_tile_gemm(tile::Accumulator<kColumns> (&sums)[kMTiles], auto left,
                                   auto right) {
#pragma unroll
  for (int byte = 0; byte < kPanels * kPanelRowBytes; byte += ptx::kMmaDepthBytes) {
    Factor<kArithmetic> rows[kMTiles];
#pragma unroll
    for (int m_tile = 0; m_tile < kMTiles; ++m_tile) {
      if constexpr (kLeft == Along::kDepth) {
        ptx::ldmatrix(rows[m_tile].high, left.down(m_tile * kWarpRows, byte));
      } else {
        ptx::ldmatrix_trans(rows[m_tile].high, left.across(byte / 2, 2 * m_tile * kWarpRows));
      }
      rows[m_tile].prepare();
    }
#pragma unroll
    for (int column = 0; column < kColumns; column += 16) {
      Factor<kArithmetic> columns;
      kRight == Along::kDepth ? ptx::ldmatrix(columns.high, right.across(column, byte))
                              : ptx::ldmatrix_trans(columns.high, right.down(byte / 2, 2 * column));
      columns.prepare();
#pragma unroll
      for (int m_tile = 0; m_tile < kMTiles; ++m_tile)
        add_16x16<kArithmetic, kIsTransposed>(sums[m_tile].values + column / 2, rows[m_tile],
                                              columns);
    }
  }
}

// Floats cannot be transposed as they are loaded. So the depth is permuted to fit the accumulator
// that the left operand came from, and each value of the right one is loaded alone.
template <int kRows>
SOFTFUSE_DEVICE void load_float_columns(uint32_t* registers, Tile<kRows> tile, int row,
                                        int column) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const uint32_t address = tile.at(fragment_first_column(ptx::lane()) + i % 2,
                                     ptx::lane() / 4 * 4, row, 4 * (column + i / 2 * 8));
    registers[i] = *static_cast<const uint32_t*>(__cvta_shared_to_generic(address));
  }
}

// sums += left right, for the given panels of the result. `left(m_tile)` is an operand in
// registers, with a column for each row of `right`.
template <Arithmetic kArithmetic, int kFirstPanel = 0, int kPanels = 0, int kMTiles, int kColumns,
          int kDepth>
SOFTFUSE_DEVICE void add_gemm(tile::Accumulator<kColumns> (&sums)[kMTiles], auto left,
                              Tile<kDepth> right) {
  using Element = OperandOf<kArithmetic>;
  constexpr bool kIsFloat = std::is_same_v<Element, float>;
  constexpr int kPanelColumns = kPanelRowBytes / sizeof(Element);
  constexpr int kEnd = kPanels == 0 ? kColumns : (kFirstPanel + kPanels) * kPanelColumns;
#pragma unroll
  for (int depth = 0; depth < kDepth; depth += ptx::kMmaDepthBytes / sizeof(Element)) {
    Factor<kArithmetic> rows[kMTiles];
#pragma unroll
    for (int m_tile = 0; m_tile < kMTiles; ++m_tile) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if constexpr (kIsFloat) {
          rows[m_tile].high[i] = bits_as<uint32_t>(left(m_tile)[depth / 2 + i % 2 * 2 + i / 2]);
        } else {
          rows[m_tile].high[i] = left(m_tile).columns_from(depth)[i];
        }
      }
      rows[m_tile].prepare();
    }
#pragma unroll
    for (int column = kFirstPanel * kPanelColumns; column < kEnd; column += 16) {
      Factor<kArithmetic> columns;
      kIsFloat ? load_float_columns(columns.high, right, depth, column)
               : ptx::ldmatrix_trans(columns.high, right.down(depth, 2 * column));
      columns.prepare();
#pragma unroll
      for (int m_tile = 0; m_tile < kMTiles; ++m_tile)
        add_16x16(sums[m_tile].values + column / 2, rows[m_tile], columns);
    }
  }
}

}  // namespace softfuse::mma
