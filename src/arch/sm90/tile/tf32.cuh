// Whole-tile GEMMs in TF32, where tensor cores take no transposed operand.
//
// An A operand has a thread's columns four apart, and an accumulator side by side. So that one can
// become the other in place, each eight keys of a GEMM go in the order 0 2 4 6 1 3 5 7.
#pragma once

#include "arch/cuda/ptx/copy.cuh"
#include "arch/sm90/tile/gemm.cuh"

namespace softfuse::tile {

// A float whose last 13 bits do not count.
enum class Tf32 : uint32_t {};

inline constexpr int kTf32Depth = 8;

template <int kColumns>
struct Operand<Tf32, kColumns> {
  SOFTFUSE_DEVICE const Operand& operand() const { return *this; }
  SOFTFUSE_DEVICE const uint32_t* columns_from(int first) const { return words + first / 2; }

  // From an accumulator's elements i and i + 1. Half a unit more turns truncation into rounding.
  SOFTFUSE_DEVICE void set_pair(int i, float low, float high) {
    constexpr uint32_t kHalfUnit = 1 << 12;
    words[i - element_row(i)] = ptx::opaque(bits_as<uint32_t>(low) + kHalfUnit);
    words[i - element_row(i) + 2] = ptx::opaque(bits_as<uint32_t>(high) + kHalfUnit);
  }

  // These columns keep their order.
  template <int kRows>
  SOFTFUSE_DEVICE void load(const SharedTile<Tf32, kRows, kColumns>& tile, int first_row) {
#pragma unroll
    for (int column = 0; column < kColumns; column += kTf32Depth) {
      const int byte = column * sizeof(Tf32) + ptx::lane() / 16 * ptx::kCopyBytes;
      ptx::ldmatrix(words + column / 2,
                    tile.address() + swizzled_offset(kRows, first_row + ptx::lane() % 16, byte));
    }
  }

  uint32_t words[kColumns / 2];
};

// A tile of values with a row for each of their columns. It is loaded in square blocks, with a row
// for each key, and each block is then transposed where it lies.
template <int kKeys, int kColumns>
struct TransposedTile {
  static constexpr int kSide = kPanelRowBytes / sizeof(Tf32);
  static constexpr int kSquareBytes = kSide * kPanelRowBytes;
  static constexpr int kSquaresAcross = kColumns / kSide;
  static constexpr int kSquares = kKeys / kSide * kSquaresAcross;

  // By one thread.
  SOFTFUSE_DEVICE void start_loading(const CUtensorMap& map, RowRun run, ptx::Mbarrier& landed,
                                     ptx::Reuse reuse) {
#pragma unroll
    for (int square = 0; square < kSquares; ++square) {
      ptx::tma_load(
          map, run.after(square / kSquaresAcross * kSide).origin(square % kSquaresAcross * kSide),
          tile.address() + square * kSquareBytes, landed, ptx::cache_policy(reuse));
    }
  }

  // By a whole warp. A lane takes four columns of eight keys, and is chosen so that no eight
  // neighbours meet in a bank, whether they load or store.
  SOFTFUSE_DEVICE void transpose(int square) {
    const int lane = ptx::opaque(ptx::lane());
    const int odd = lane & 1;
    const int column = 4 * ((lane & 4) | odd << 1 | (lane >> 1 & 1));
    const int key = 8 * (lane >> 3 ^ (lane >> 2 & 1));
    const uint32_t first = tile.address() + square * kSquareBytes;
    const uint32_t source = first + swizzled_offset(kSide, key + odd, column * sizeof(Tf32));
    const uint32_t destination =
        first + swizzled_offset(kSide, column, (key + 4 * odd) * sizeof(Tf32));
    // Within eight rows, a step in the row or in the vector flips bits of the address.
    constexpr int kRowFlip = kPanelRowBytes + ptx::kCopyBytes;

    Vec<uint32_t, 4> rows[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      rows[i] = bits_as<Vec<uint32_t, 4>>(ptx::load_shared(source ^ i * kRowFlip));
    }
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const auto word = [&](int pair) { return rows[2 * pair + i % 2].values[i / 2]; };
      ptx::store_shared(destination ^ i / 2 * kRowFlip ^ i % 2 * ptx::kCopyBytes,
                        {word(0), word(1), word(2), word(3)});
    }
  }

  SharedTile<Tf32, kColumns, kKeys> tile;
};

}  // namespace softfuse::tile
