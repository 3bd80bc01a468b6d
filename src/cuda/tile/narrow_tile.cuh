// FP8 rows in shared memory, on their way into a 16-bit tile.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cuda/hw/copy.cuh"
#include "cuda/tile/shared_tile.cuh"
#include "math/float8.h"

namespace softfuse::tile {

// The rows lie end to end, as one panel without a swizzle.
template <int kRows, int kColumns>
struct alignas(kPanelRowBytes) NarrowTile {
  static constexpr int kRowCount = kRows;
  static constexpr int kPanels = 1;
  static constexpr int kPanelColumns = kColumns;

  SOFTFUSE_DEVICE uint32_t panel_address(int /*panel*/, int row) const {
    return hw::shared_address(bytes) + row * kColumns;
  }

  // By a whole warp. Four lanes take 64 columns of a row, which become a row of a panel, so that a
  // step of the warp fills one swizzle atom.
  template <class Element, int kTileRows>
  SOFTFUSE_DEVICE void widen(SharedTile<Element, kTileRows, kColumns>& tile, int first_row,
                             Widening widening, bool negate) const {
    const uint32_t factors = widening.factors ^ (negate ? 0x80008000 : 0);
    const auto widen_words = [&](uint32_t first, uint32_t second) {
      const auto pair = [&](uint32_t extended) {
        return hw::multiply_pairs<Element>(widening.align(extended), factors);
      };
      return uint4{pair(hw::extend_bytes<0>(first)), pair(hw::extend_bytes<2>(first)),
                   pair(hw::extend_bytes<0>(second)), pair(hw::extend_bytes<2>(second))};
    };
    const int row = hw::lane() / 4;
    const int byte = hw::lane() % 4 * hw::kCopyBytes;
    const uint32_t source = panel_address(0, row) + byte;
    const uint32_t left = tile.panel_address(0, first_row) + swizzled_offset(kTileRows, row, 2 * byte);
    const uint32_t right = left ^ hw::kCopyBytes;

    constexpr int kTilePanels = SharedTile<Element, kTileRows, kColumns>::kPanels;
    constexpr int kSteps = kRows / 8 * kTilePanels;
    const auto load = [&](int step) {
      return hw::load_shared(source + step / kTilePanels * 8 * kColumns + step % kTilePanels * tile.kPanelColumns);
    };
    // Each load is a step ahead, since the compiler may not move it past a store.
    uint4 next = load(0);
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const uint4 words = next;
      if (step + 1 < kSteps) next = load(step + 1);
      const int offset = step / kTilePanels * kSwizzleAtomBytes + step % kTilePanels * tile.kPanelBytes;
      hw::store_shared(left + offset, widen_words(words.x, words.y));
      hw::store_shared(right + offset, widen_words(words.z, words.w));
    }
  }

  std::byte bytes[kRows * kColumns];
};

}  // namespace softfuse::tile
