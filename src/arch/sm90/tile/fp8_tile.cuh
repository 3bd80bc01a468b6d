// FP8 rows in shared memory, on their way into a float16 tile.
#pragma once

#include "arch/cuda/ptx/copy.cuh"
#include "arch/cuda/ptx/numbers.cuh"
#include "arch/sm90/tile/shared_tile.cuh"

namespace softfuse::tile {

// The rows of a panel lie end to end, without a swizzle.
template <int kRows, int kColumns>
struct alignas(kPanelRowBytes) Fp8Tile {
  static constexpr int kRowCount = kRows;
  static constexpr int kPanelColumns = fp8_panel_columns(kColumns);
  static constexpr int kPanels = kColumns / kPanelColumns;

  static SOFTFUSE_DEVICE constexpr int offset(int row, int column) {
    return (column / kPanelColumns * kRows + row) * kPanelColumns + column % kPanelColumns;
  }
  SOFTFUSE_DEVICE uint32_t panel_address(int panel, int row) const {
    return ptx::shared_address(bytes) + (panel * kRows + row) * kPanelColumns;
  }

  // By a whole warp. Four lanes take 64 columns of a row, which become a row of a panel, so that a
  // step of the warp fills one swizzle atom.
  template <class Narrow, int kTileRows>
  SOFTFUSE_DEVICE void widen(SharedTile<Float16, kTileRows, kColumns>& tile, int first_row) const {
    const auto widen_words = [](uint32_t first, uint32_t second) {
      const uint2 low = ptx::widen_fp8<Narrow>(first);
      const uint2 high = ptx::widen_fp8<Narrow>(second);
      return uint4{low.x, low.y, high.x, high.y};
    };
    const unsigned lane = ptx::opaque(ptx::lane());
    const int row = lane / 4;
    const int byte = lane % 4 * ptx::kCopyBytes;
    const uint32_t source = panel_address(0, row) + byte;
    const uint32_t left =
        tile.panel_address(0, first_row) + swizzled_offset(kTileRows, row, 2 * byte);
    const uint32_t right = left ^ ptx::kCopyBytes;

    constexpr int kTilePanels = SharedTile<Float16, kTileRows, kColumns>::kPanels;
    constexpr int kSteps = kRows / 8 * kTilePanels;
    const auto load = [&](int step) {
      return ptx::load_shared(
          source + offset(step / kTilePanels * 8, step % kTilePanels * tile.kPanelColumns));
    };
    // Loads run ahead by hand, since the compiler may not move one past a store.
    constexpr int kAhead = 2;
    uint4 loaded[kAhead] = {load(0), load(1)};
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const uint4 words = loaded[step % kAhead];
      if (step + kAhead < kSteps) loaded[step % kAhead] = load(step + kAhead);
      const int place =
          step / kTilePanels * kSwizzleAtomBytes + step % kTilePanels * tile.kPanelBytes;
      ptx::store_shared(left + place, widen_words(words.x, words.y));
      ptx::store_shared(right + place, widen_words(words.z, words.w));
    }
  }

  std::byte bytes[kRows * kColumns];
};

}  // namespace softfuse::tile
