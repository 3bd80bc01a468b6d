// Fills a shared tile from rows that lie anywhere. All calls are made by a whole warp.
#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "cuda/hw/copy.cuh"
#include "cuda/tile/shared_tile.cuh"
#include "math/float8.h"

namespace softfuse::tile {

inline constexpr int kRunRows = hw::kWarpThreads;

// A run of rows, one for each lane. Dead rows, and columns past the last, become zeros.
struct RowSource {
  const std::byte* own_row;
  uint32_t live_rows;
  int columns;
  int64_t column_stride_bytes;
  bool takes_vectors;  // Rows are whole, aligned pieces of 16 bytes.
};

// How the lanes share a run: `kRowLanes` neighbours take a row, a piece each and lap after lap.
template <int kRowBytes, int kRowLanes>
struct RunWalk {
  static constexpr int kStepRows = hw::kWarpThreads / kRowLanes;
  static constexpr int kSteps = kRunRows / kStepRows;
  static constexpr int kLapBytes = kRowLanes * hw::kCopyBytes;
  static constexpr int kLaps = kRowBytes / kLapBytes;

  static SOFTFUSE_DEVICE int row(int step) { return step * kStepRows + hw::lane() / kRowLanes; }
  static SOFTFUSE_DEVICE int byte(int lap) {
    return lap * kLapBytes + hw::lane() % kRowLanes * hw::kCopyBytes;
  }

  // `destination(step, lap)` is the shared address of this lane's piece.
  template <class Unit, class Destination>
  static SOFTFUSE_DEVICE void start_copies(const RowSource& source, Destination destination) {
    if (!source.takes_vectors) return copy_elements<Unit>(source, destination);
    const int row_bytes = source.columns * sizeof(Unit);
    uint32_t live[kLaps];
#pragma unroll
    for (int lap = 0; lap < kLaps; ++lap) {
      live[lap] = byte(lap) < row_bytes ? source.live_rows >> row(0) : 0;
    }
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const std::byte* first = address_of(source, step) + byte(0);
#pragma unroll
      for (int lap = 0; lap < kLaps; ++lap) {
        hw::start_copy(destination(step, lap), first + lap * kLapBytes,
                       (live[lap] & 1U << step * kStepRows) != 0);
      }
    }
  }

 private:
  static SOFTFUSE_DEVICE const std::byte* address_of(const RowSource& source, int step) {
    return reinterpret_cast<const std::byte*>(
        __shfl_sync(hw::kAllLanes, reinterpret_cast<uintptr_t>(source.own_row), row(step)));
  }

  template <class Unit, class Destination>
  static SOFTFUSE_DEVICE void copy_elements(const RowSource& source, Destination destination) {
    constexpr int kUnits = hw::kCopyBytes / sizeof(Unit);
#pragma unroll 1
    for (int piece = 0; piece < kSteps * kLaps; ++piece) {
      const int step = piece / kLaps;
      const int first = byte(piece % kLaps) / sizeof(Unit);
      const int count = (source.live_rows >> row(step) & 1) != 0 ? source.columns - first : 0;
      const std::byte* address = address_of(source, step) + first * source.column_stride_bytes;
      auto* units = static_cast<Unit*>(__cvta_shared_to_generic(destination(step, piece % kLaps)));
#pragma unroll 2
      for (int i = 0; i < kUnits; ++i, address += source.column_stride_bytes) {
        units[i] = i < count ? __ldg(reinterpret_cast<const Unit*>(address)) : Unit{0};
      }
    }
  }
};

// `first_row` is a multiple of the run's length.
template <class Element, int kRows, int kColumns>
SOFTFUSE_DEVICE void start_gather(SharedTile<Element, kRows, kColumns>& tile, int first_row,
                                  const RowSource& source) {
  using Walk = RunWalk<kColumns * sizeof(Element), kPanelRowBytes / hw::kCopyBytes>;
  const uint32_t even = tile.address() + first_row * kPanelRowBytes +
                        swizzled_offset(kRows, Walk::row(0), Walk::byte(0));
  // Every other step is half an atom further on, where the swizzle swaps the halves of a row.
  const uint32_t odd = (even ^ kPanelRowBytes / 2) + kSwizzleAtomBytes / 2;
  Walk::template start_copies<uint16_t>(source, [&](int step, int lap) {
    return (step % 2 == 0 ? even : odd) + step / 2 * kSwizzleAtomBytes + lap * tile.kPanelBytes;
  });
}

// FP8 rows on their way into a 16-bit tile. Each lane widens the pieces that it copied, so the
// lanes need not wait for each other.
template <int kColumns>
class alignas(kPanelRowBytes) NarrowRun {
 public:
  // The copies are one group.
  SOFTFUSE_DEVICE void start_gather(const RowSource& source) {
    Walk::template start_copies<uint8_t>(source,
                                         [&](int step, int lap) { return piece(step, lap); });
    hw::commit_copies();
  }

  template <class Element, int kRows>
  SOFTFUSE_DEVICE void widen(SharedTile<Element, kRows, kColumns>& tile, int first_row,
                             Widening widening, bool negate) const {
    const uint32_t factors = widening.factors ^ (negate ? 0x80008000 : 0);
    const auto widen_words = [&](uint32_t first, uint32_t second) {
      const auto pair = [&](uint32_t extended) {
        return hw::multiply_pairs<Element>(widening.align(extended), factors);
      };
      return uint4{pair(hw::extend_bytes<0>(first)), pair(hw::extend_bytes<2>(first)),
                   pair(hw::extend_bytes<0>(second)), pair(hw::extend_bytes<2>(second))};
    };
    const uint32_t left = tile.address() + first_row * kPanelRowBytes +
                          swizzled_offset(kRows, Walk::row(0), 2 * Walk::byte(0));
    const uint32_t right = left ^ hw::kCopyBytes;

    // Each load is a piece ahead, since the compiler may not move it past a store.
    constexpr int kPieces = Walk::kSteps * Walk::kLaps;
    uint4 next = hw::load_shared(piece(0, 0));
#pragma unroll
    for (int i = 0; i < kPieces; ++i) {
      const uint4 words = next;
      if (i + 1 < kPieces) next = hw::load_shared(piece(0, i + 1));
      const int offset = i / Walk::kLaps * kSwizzleAtomBytes + i % Walk::kLaps * tile.kPanelBytes;
      hw::store_shared(left + offset, widen_words(words.x, words.y));
      hw::store_shared(right + offset, widen_words(words.z, words.w));
    }
  }

 private:
  // A lap becomes a panel and a step an atom, and neighbouring rows store to different banks.
  using Walk = RunWalk<kColumns, 4>;

  SOFTFUSE_DEVICE uint32_t piece(int step, int lap) const {
    return hw::shared_address(bytes_) +
           ((step * Walk::kLaps + lap) * hw::kWarpThreads + hw::lane()) * hw::kCopyBytes;
  }

  std::byte bytes_[kRunRows * kColumns];
};

}  // namespace softfuse::tile
