// Where a tile's elements lie in the registers of a warp and in swizzled shared memory.
#pragma once

#include "base/range.h"

namespace softfuse {

inline constexpr int kWarpRows = 16;

// A warp holds 16 rows of a tensor-core accumulator. Each thread has two of them, its row 0 and
// row 1, and shares those with its quad: the four lanes take turns, two columns at a time.
SOFTFUSE_INLINE constexpr int fragment_row(int lane, int thread_row) {
  return (lane >> 2) + 8 * thread_row;
}
SOFTFUSE_INLINE constexpr int fragment_first_column(int lane) { return 2 * (lane & 3); }

// For a thread's element `i`: which of its rows, how far past its first column, and how many of
// that row's elements come before.
SOFTFUSE_INLINE constexpr int element_row(int i) { return i / 2 % 2; }
SOFTFUSE_INLINE constexpr int element_column(int i) { return i / 4 * 8 + i % 2; }
SOFTFUSE_INLINE constexpr int element_rank(int i) { return i / 4 * 2 + i % 2; }

SOFTFUSE_INLINE constexpr int column_of_rank(int rank) { return rank / 2 * 8 + rank % 2; }

// The lane's eight out of a word with a bit for each of 32 columns, by rank.
SOFTFUSE_INLINE uint32_t own_columns_of(int lane, uint32_t word) {
  return (word >> fragment_first_column(lane) & 0x03030303) * 0x01041040 >> 24;
}

// Bit `element_rank(i)` says whether the lane's element i lies in `columns`, a range inside
// [0, 128]. One bit test per element is far cheaper than two comparisons.
SOFTFUSE_INLINE uint32_t columns_as_bits(int lane, Range columns) {
  const auto bits_from = [lane](int column) {
    const auto past = static_cast<uint32_t>(column + 6 - fragment_first_column(lane));
    return static_cast<uint32_t>(~uint64_t{0} << (past / 8 + (past + 1) / 8));
  };
  return bits_from(columns.begin) & ~bits_from(columns.end);
}

// A shared tile is a row of panels: runs of columns 128 bytes wide. In a panel, a row's 16-byte
// vectors are permuted by its low bits, so that a column of vectors touches every bank.
inline constexpr int kPanelRowBytes = 128;
inline constexpr int kSwizzleAtomBytes = 8 * kPanelRowBytes;

// The permutations repeat after this many rows. MFMA reads rows i and i + 8 in one phase.
#ifdef SOFTFUSE_WITH_HIP
inline constexpr int kSwizzleRows = 16;
#else
inline constexpr int kSwizzleRows = 8;
#endif

SOFTFUSE_INLINE constexpr int swizzled_offset(int rows, int row, int byte) {
  const int panel = byte >> 7;
  const int swizzle = (row & 7) ^ (kSwizzleRows > 8 && (row & 8) != 0 ? 6 : 0);
  return (panel * rows + row) * kPanelRowBytes + ((byte & (kPanelRowBytes - 1)) ^ swizzle << 4);
}

// A panel without a swizzle: eight rows of a 16-byte vector lie together, as a core matrix. A
// warp's accumulator then goes to it in whole lines, with no need to pass through shared memory.
inline constexpr int kCoreBytes = 128;

SOFTFUSE_INLINE constexpr int plain_offset(int row, int byte) {
  return (row >> 3) * kSwizzleAtomBytes + (byte >> 4) * kCoreBytes + (row & 7) * 16 + (byte & 15);
}

// An FP8 tile has the fewest panels that TMA can fill, all of one width.
constexpr int fp8_panel_columns(int columns) { return columns / max(ceil_div(columns, 256), 1); }

}  // namespace softfuse
