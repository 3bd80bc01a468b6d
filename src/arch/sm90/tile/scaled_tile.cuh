// FP8 rows with a scale each, in shared memory, on their way into a 16-bit tile.
#pragma once

#include "arch/cuda/ptx/copy.cuh"
#include "arch/cuda/ptx/numbers.cuh"
#include "arch/sm90/tile/shared_tile.cuh"

namespace softfuse::tile {

// A scale between the rows of a cache leaves them aligned to only four bytes. TMA copies from the
// multiple of 16 before, so each row has a spare vector, and starts at any word of its first.
template <int kRows, int kColumns>
struct alignas(kPanelRowBytes) ScaledTile {
  static constexpr int kRowCount = kRows;
  static constexpr int kRowWords = kColumns / sizeof(uint32_t);

  // By a whole warp, for `kCount` of the rows. `live` says which words a row takes.
  template <class Narrow, int kCount, class Element, int kTileRows>
  SOFTFUSE_DEVICE void dequantise(int first_row, Range live,
                                  SharedTile<Element, kTileRows, kColumns>& tile,
                                  int tile_row) const {
    // A lane takes a word at a time, from the four rows whose scales one load brings.
    constexpr int kQuadRows = 4;
    constexpr int kRowLanes = min(kRowWords, ptx::kWarpThreads);
    constexpr int kGroupRows = kQuadRows * ptx::kWarpThreads / kRowLanes;
    constexpr int kLaps = kRowWords / kRowLanes;
    constexpr int kSteps = kCount / kGroupRows * kLaps;
    constexpr int kLapBytes = kRowLanes * sizeof(uint2);
    const unsigned lane = ptx::opaque(ptx::lane());
    const int own_row = lane / kRowLanes * kQuadRows;
    const int own_word = live.begin + lane % kRowLanes;
    const uint32_t destination =
        tile.panel_address(0, tile_row) +
        swizzled_offset(kTileRows, own_row, lane % kRowLanes * sizeof(uint2));

    using Quad = Vec<uint32_t, kQuadRows>;
    const auto load = [&](int step) {
      // Columns past the last meet zeros in q, or are not stored. They must only be finite.
      const int word = min(own_word + step % kLaps * kRowLanes, live.end - 1);
      Quad quad;
#pragma unroll
      for (int i = 0; i < kQuadRows; ++i) {
        quad.values[i] = words[first_row + own_row + step / kLaps * kGroupRows + i][word];
      }
      return quad;
    };
    const auto load_scales = [&](int step) {
      return scales[(first_row + own_row) / kQuadRows + step / kLaps * kGroupRows / kQuadRows];
    };
    // Loads run ahead by hand, since the compiler may not move one past a store.
    Quad next = load(0);
    auto next_scales = load_scales(0);
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const Quad quad = next;
      const auto factors = next_scales;
      if (step + 1 < kSteps) next = load(step + 1);
      if (step + 1 < kSteps && (step + 1) % kLaps == 0) next_scales = load_scales(step + 1);
#pragma unroll
      for (int i = 0; i < kQuadRows; ++i) {
        const int row = step / kLaps * kGroupRows + i;
        const uint32_t address = (destination ^ swizzled_offset(kTileRows, row % 8, 0)) +
                                 swizzled_offset(kTileRows, row / 8 * 8, step % kLaps * kLapBytes);
        const uint2 halves = ptx::widen_fp8<Narrow>(quad.values[i]);
        const auto scaled = [&](uint32_t pair) {
          return ptx::pack<Element>(ptx::unpack<Float16>(pair, 0) * factors.values[i],
                                    ptx::unpack<Float16>(pair, 1) * factors.values[i]);
        };
        *static_cast<uint2*>(__cvta_shared_to_generic(address)) = {scaled(halves.x),
                                                                   scaled(halves.y)};
      }
    }
  }

  SOFTFUSE_DEVICE uint32_t scale_address(int row) const {
    return ptx::shared_address(scales) + row * sizeof(float);
  }

  uint32_t words[kRows][kRowWords + ptx::kCopyBytes / sizeof(uint32_t)];
  Vec<float, 4> scales[kRows / 4];
};

}  // namespace softfuse::tile
