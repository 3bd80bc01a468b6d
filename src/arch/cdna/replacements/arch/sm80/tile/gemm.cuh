// A warp's GEMMs on MFMA. Both warps of a wave must make each call together, with the same `right`.
//
// Each is computed transposed. MFMA's B is the left operand: eight rows of each warp. Its A is the
// right one, whose columns are dealt to A's rows so that each lane gets the results that mma.sync
// would give it.
#pragma once

#include "arch/cuda/tile/fragment.cuh"
#include "arch/sm80/tile/shared_tile.cuh"
#include "base/arithmetic.h"
#include "base/gemm_shape.h"

namespace softfuse::mma {

inline constexpr int kDepthBytes = 64;

SOFTFUSE_DEVICE bool must_multiply(bool needs_result) {
  return amdgcn::ballot(~uint64_t{0}, needs_result) != 0;
}

// The lane's quarter of the depth. And for its row of A: which of a lane's four results that row
// makes, and the first column of the lanes that get them.
SOFTFUSE_DEVICE int depth_quarter() { return cdna::wave_lane() / 16; }
SOFTFUSE_DEVICE int own_result() { return cdna::wave_lane() % 4; }
SOFTFUSE_DEVICE int own_first_column() { return fragment_first_column(cdna::wave_lane() % 16 / 4); }

// The left operand of an M tile: the lane's part of the depth, for each of its two rows.
using LeftRows = uint4[tile::kThreadRows];

// `column_of(result)` counts from the thread's first column.
template <class Element, int kMTiles, int kColumns>
SOFTFUSE_DEVICE void add_columns(tile::Accumulator<kColumns> (&sums)[kMTiles],
                                 const LeftRows (&left)[kMTiles], uint4 right, auto column_of) {
#pragma unroll
  for (int i = 0; i < kMTiles * tile::kThreadRows; ++i) {
    const int row = i % tile::kThreadRows;
    const auto value = [&](int result) -> float& {
      return sums[i / tile::kThreadRows]
          .values[column_of(result) / 8 * 4 + 2 * row + column_of(result) % 2];
    };
    float results[] = {value(0), value(1), value(2), value(3)};
    amdgcn::mfma<Element>(results, right, left[i / tile::kThreadRows][row]);
#pragma unroll
    for (int result = 0; result < 4; ++result) value(result) = results[result];
  }
}

// The first or second halves of eight words.
SOFTFUSE_DEVICE uint4 halves_of(const uint32_t (&words)[8], int half) {
  const auto pair = [&](int i) {
    return __byte_perm(words[i], words[i + 1], half == 0 ? 0x5410 : 0x7632);
  };
  return {pair(0), pair(2), pair(4), pair(6)};
}

// For a right operand whose rows are the depth. No instruction transposes it, so a lane loads two
// neighbouring columns from each row, for two MFMAs. `row_of(i)` is where its depth i lies.
template <class Element, int kFirstColumn, int kEndColumn>
SOFTFUSE_DEVICE void add_transposed(auto& sums, const auto& left, auto right, int depth,
                                    auto row_of) {
  constexpr int kBytes = sizeof(Element);
#pragma unroll
  for (int step = kFirstColumn / 32; step < kEndColumn / 32; ++step) {
    // A step's four runs of 8 columns lie so that two quarters of the wave use different banks.
    const int first = kBytes == 2 ? step / 2 * 64 + step % 2 * 16 : step * 32;
    const auto run_of = [](int result) {
      return kBytes == 2 ? result % 2 * 8 + result / 2 * 32 : result * 8;
    };
    std::conditional_t<kBytes == 2, uint32_t, uint2> pairs[16 / kBytes];
#pragma unroll
    for (int i = 0; i < 16 / kBytes; ++i) {
      pairs[i] = amdgcn::ds_read<std::decay_t<decltype(pairs[i])>>(right.at(
          row_of(i), kBytes * (run_of(own_result()) + own_first_column()), depth, kBytes * first));
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const auto column_of = [&](int result) { return first + run_of(result) + half; };
      if constexpr (kBytes == 2) {
        add_columns<Element>(sums, left, halves_of(pairs, half), column_of);
      } else {
        const auto of = [&](int i) { return half == 0 ? pairs[i].x : pairs[i].y; };
        add_columns<Element>(sums, left, {of(0), of(1), of(2), of(3)}, column_of);
      }
    }
  }
}

template <Along kAlong>
SOFTFUSE_DEVICE uint4 load_left(auto left, int first_row, int thread_row, int byte) {
  const int row = fragment_row(ptx::lane(), thread_row);
  if constexpr (kAlong == Along::kDepth) {
    return amdgcn::ds_read<uint4>(left.at(row, 16 * depth_quarter(), first_row, byte));
  } else {
    uint32_t values[8];
#pragma unroll
    for (int i = 0; i < 8; ++i)
      values[i] = amdgcn::ds_read<uint16_t>(
          left.at(8 * depth_quarter() + i, 2 * row, byte / 2, 2 * first_row));
    return halves_of(values, 0);
  }
}

template <int kMTiles, int kPanels>
struct HeldRows {
  // From a tile of that panel alone, which starts at the warp's first row.
  SOFTFUSE_DEVICE void load(int panel, auto rows) {
#pragma unroll
    for (int byte = 0; byte < kPanelRowBytes; byte += kDepthBytes) {
#pragma unroll
      for (int i = 0; i < kMTiles * tile::kThreadRows; ++i) {
        values[(panel * kPanelRowBytes + byte) / kDepthBytes][i / 2][i % 2] =
            load_left<Along::kDepth>(rows, i / 2 * kWarpRows, i % 2, byte);
      }
    }
  }

  LeftRows values[kPanels * kPanelRowBytes / kDepthBytes][kMTiles];
};

template <Along kAlong, int kMTiles, int kPanels>
SOFTFUSE_DEVICE uint4 load_left(const HeldRows<kMTiles, kPanels>* left, int first_row,
                                int thread_row, int byte) {
  return left->values[byte / kDepthBytes][first_row / kWarpRows][thread_row];
}

// As for mma.sync. Floats are multiplied as they are, so either order of the operands gives the
// same bits.
template <Arithmetic kArithmetic, int kPanels, Along kLeft = Along::kDepth,
          Along kRight = Along::kDepth, bool kIsTransposed = false, int kMTiles, int kColumns>
SOFTFUSE_DEVICE void add_tile_gemm(tile::Accumulator<kColumns> (&sums)[kMTiles], auto left,
                                   auto right) {
  using Element = OperandOf<kArithmetic>;
#pragma unroll
  for (int byte = 0; byte < kPanels * kPanelRowBytes; byte += kDepthBytes) {
    LeftRows rows[kMTiles];
#pragma unroll
    for (int i = 0; i < kMTiles * tile::kThreadRows; ++i)
      rows[i / 2][i % 2] = load_left<kLeft>(left, i / 2 * kWarpRows, i % 2, byte);
    if constexpr (kRight == Along::kDepth) {
#pragma unroll
      for (int first = 0; first < kColumns; first += 16) {
        const int own = own_first_column() + column_of_rank(own_result());
        add_columns<Element>(
            sums, rows, amdgcn::ds_read<uint4>(right.at(own, 16 * depth_quarter(), first, byte)),
            [&](int result) { return first + column_of_rank(result); });
      }
    } else {
      add_transposed<Element, 0, kColumns>(sums, rows, right, byte / 2,
                                           [](int i) { return 8 * depth_quarter() + i; });
    }
  }
}

template <Arithmetic kArithmetic, int kFirstPanel = 0, int kPanels = 0, int kMTiles, int kColumns,
          int kDepth>
SOFTFUSE_DEVICE void add_gemm(tile::Accumulator<kColumns> (&sums)[kMTiles], auto left,
                              Tile<kDepth> right) {
  using Element = OperandOf<kArithmetic>;
  constexpr int kPanelColumns = kPanelRowBytes / sizeof(Element);
  constexpr int kEnd = kPanels == 0 ? kColumns : (kFirstPanel + kPanels) * kPanelColumns;
#pragma unroll
  for (int depth = 0; depth < kDepth; depth += kDepthBytes / sizeof(Element)) {
    LeftRows rows[kMTiles];
#pragma unroll
    for (int i = 0; i < kMTiles * tile::kThreadRows; ++i) {
      const auto word = [&, row = i % 2](int rank) {
        if constexpr (std::is_same_v<Element, float>) {
          return bits_as<uint32_t>(left(i / 2)[depth / 2 + rank / 2 * 4 + 2 * row + rank % 2]);
        } else {
          return left(i / 2).columns_from(depth)[2 * rank + row];
        }
      };
      rows[i / 2][i % 2] = {word(0), word(1), word(2), word(3)};
    }
    // The depth is in the order of the accumulator that the left operand came from.
    add_transposed<Element, kFirstPanel * kPanelColumns, kEnd>(
        sums, rows, right, depth,
        [](int rank) { return fragment_first_column(ptx::lane()) + column_of_rank(rank); });
  }
}

}  // namespace softfuse::mma
