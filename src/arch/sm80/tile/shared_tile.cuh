// Addresses in a swizzled tile of shared memory.
#pragma once

#include "arch/cuda/ptx/warp.cuh"
#include "arch/cuda/tile/fragment_map.h"

namespace softfuse::mma {

// The address of a tile of `kRows` rows, or of what lies from a multiple of 16 rows on.
template <int kRows>
struct Tile {
  SOFTFUSE_DEVICE Tile from_row(int row) const { return {address + row * kPanelRowBytes}; }
  SOFTFUSE_DEVICE Tile from_panel(int panel) const { return from_row(panel * kRows); }

  // This lane's address for the four matrices of 16 rows by 32 bytes, down first or across first.
  SOFTFUSE_DEVICE uint32_t down(int row, int byte) const {
    return at(ptx::lane() % 16, ptx::lane() / 16 * 16, row, byte);
  }
  SOFTFUSE_DEVICE uint32_t across(int row, int byte) const {
    return at(ptx::lane() % 8 + ptx::lane() / 16 * 8, ptx::lane() / 8 % 2 * 16, row, byte);
  }

  // Written so that a constant position costs one of four registers and an immediate.
  SOFTFUSE_DEVICE uint32_t at(int own_row, int own_byte, int row, int byte) const {
    return ((address + swizzled_offset(kRows, own_row, own_byte)) ^ byte % kPanelRowBytes) +
           (byte / kPanelRowBytes * kRows + row) * kPanelRowBytes;
  }

  uint32_t address;
};

// A warp's rows of a tile in registers, as a GEMM's left operand. Only AMD's GPUs need it.
template <int kMTiles, int kPanels>
struct HeldRows;

// Up to 64 bytes of a tile's rows, from a multiple of that width on.
template <int kRows>
struct ColumnsOf {
  SOFTFUSE_DEVICE uint32_t down(int row, int byte) const {
    return panel().down(row, byte) ^ first_byte % kPanelRowBytes;
  }
  SOFTFUSE_DEVICE uint32_t across(int row, int byte) const {
    return panel().across(row, byte) ^ first_byte % kPanelRowBytes;
  }
  SOFTFUSE_DEVICE uint32_t at(int own_row, int own_byte, int row, int byte) const {
    return panel().at(own_row, own_byte, row, byte) ^ first_byte % kPanelRowBytes;
  }
  SOFTFUSE_DEVICE Tile<kRows> panel() const { return tile.from_panel(first_byte / kPanelRowBytes); }

  Tile<kRows> tile;
  int first_byte;
};

}  // namespace softfuse::mma
