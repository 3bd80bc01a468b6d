// A swizzled tile in shared memory, and how TMA fills it.
#pragma once

#include "arch/sm90/ptx/tma.cuh"
#include "arch/sm90/ptx/wgmma.cuh"

namespace softfuse::tile {

template <class Element, int kRows, int kColumns>
struct alignas(kSwizzleAtomBytes) SharedTile {
  static constexpr int kRowCount = kRows;
  static constexpr int kPanelColumns = kPanelRowBytes / sizeof(Element);
  // The last may be half used. TMA fills it whole, and the GEMMs leave the rest out.
  static constexpr int kPanels = ceil_div(kColumns, kPanelColumns);
  static constexpr int kPanelBytes = kRows * kPanelRowBytes;
  static_assert(2 * kColumns % kPanelColumns == 0 && kPanelBytes % kSwizzleAtomBytes == 0);

  SOFTFUSE_DEVICE uint32_t address() const { return ptx::shared_address(bytes); }
  // `row` is a multiple of 8.
  SOFTFUSE_DEVICE uint32_t panel_address(int panel, int row) const {
    return address() + panel * kPanelBytes + row * kPanelRowBytes;
  }

  // This lane's part in moving the 16 x 16 block at (row, column) to or from a warp's registers.
  SOFTFUSE_DEVICE uint32_t matrix_address(int row, int column) const {
    const int byte = (column + ptx::lane() / 16 * 8) * sizeof(Element);
    return address() + swizzled_offset(kRows, row + ptx::lane() % 16, byte);
  }

  // A warp's rows, from the pairs of an `Operand`.
  SOFTFUSE_DEVICE void store(const uint32_t (&pairs)[kColumns / 4], int first_row) {
#pragma unroll
    for (int column = 0; column < kColumns; column += 16) {
      ptx::stmatrix(matrix_address(first_row, column), pairs + column / 4);
    }
  }

  // The tile as an operand of wgmma, which takes 16 of its columns or of its rows at a time.
  struct Described {
    SOFTFUSE_DEVICE const Described& operand() const { return *this; }
    SOFTFUSE_DEVICE ptx::MatrixDescriptor columns_from(int first) const {
      return origin + swizzled_offset(kRows, 0, first * sizeof(Element));
    }
    SOFTFUSE_DEVICE ptx::MatrixDescriptor rows_from(int first) const {
      return origin + swizzled_offset(kRows, first, 0);
    }

    // What lies from there on.
    SOFTFUSE_DEVICE Described from(int row, int panel) const {
      return {origin + (panel * kRows + row) * kPanelRowBytes};
    }

    ptx::MatrixDescriptor origin;
  };

  SOFTFUSE_DEVICE Described operand() const { return {{address(), kPanelBytes}}; }

  // One of the tiles that stand side by side in this one.
  template <int kPartColumns>
  SOFTFUSE_DEVICE const auto& part(int index) const {
    return reinterpret_cast<const SharedTile<Element, kRows, kPartColumns>*>(this)[index];
  }

  std::byte bytes[kPanels * kPanelBytes];
};

// A box of a map from `cuda::make_row_map`. It starts `box_from_end` tokens before the end of
// `tokens`, and has zeros wherever it reaches before their start.
struct RowRun {
  SOFTFUSE_DEVICE ptx::BoxOrigin origin(int column) const {
    return {{column, head, tokens.size() - box_from_end, tokens.begin, sequence}};
  }

  // The box that starts this many tokens later.
  SOFTFUSE_DEVICE RowRun after(int count) const {
    return {sequence, tokens, head, box_from_end - count};
  }

  int sequence;
  Range tokens;
  int head;
  int box_from_end;
};

// By one thread. Columns past the tensor's last are zeros too.
template <class Tile>
SOFTFUSE_DEVICE void start_loading(Tile& tile, const CUtensorMap& map, RowRun run,
                                   ptx::Mbarrier& full_barrier, ptx::Reuse reuse,
                                   int first_row = 0) {
#pragma unroll
  for (int panel = 0; panel < Tile::kPanels; ++panel) {
    ptx::tma_load(map, run.origin(panel * Tile::kPanelColumns),
                  tile.panel_address(panel, first_row), full_barrier, ptx::cache_policy(reuse));
  }
}

// By a whole warp, for a tile that has its mbarrier to itself. Its boxes lie one under the other.
template <class Tile, int kRuns>
SOFTFUSE_DEVICE void load_rows(Tile& tile, const CUtensorMap& map, const RowRun (&runs)[kRuns],
                               ptx::Mbarrier& full_barrier, ptx::Reuse reuse) {
  if (ptx::elect_one()) {
    full_barrier.arrive_expect_tx(sizeof(tile));
#pragma unroll
    for (int run = 0; run < kRuns; ++run)
      start_loading(tile, map, runs[run], full_barrier, reuse, run * Tile::kRowCount / kRuns);
  }
  __syncwarp();
}

template <class Tile>
SOFTFUSE_DEVICE void prefetch_rows(const CUtensorMap& map, RowRun run) {
  if (ptx::elect_one()) {
#pragma unroll
    for (int panel = 0; panel < Tile::kPanels; ++panel) {
      ptx::tma_prefetch(map, run.origin(panel * Tile::kPanelColumns));
    }
  }
  __syncwarp();
}

}  // namespace softfuse::tile
