// Fills a shared tile from rows that lie anywhere. All calls are made by a whole warp.
#pragma once

#include "arch/cuda/ptx/copy.cuh"
#include "arch/sm90/tile/fp8_tile.cuh"
#include "base/view.h"

namespace softfuse::tile {

// How the lanes share a tile's rows: `kRowLanes` neighbours take a row, a vector each, in as many
// laps as it needs. The warp takes `kStepRows` rows in a step. Few lanes mean few rows, and so few
// addresses, for each.
template <class Unit_, int kColumns>
class Lanes {
 public:
  using Unit = Unit_;
  static constexpr int kRowLanes = 4;
  static constexpr int kStepRows = ptx::kWarpThreads / kRowLanes;
  static constexpr int kLapBytes = kRowLanes * ptx::kCopyBytes;
  static constexpr int kLaps = kColumns * sizeof(Unit) / kLapBytes;

  SOFTFUSE_DEVICE int row(int step) const { return step * kStepRows + lane_ / kRowLanes; }
  SOFTFUSE_DEVICE int byte(int lap) const {
    return lap * kLapBytes + lane_ % kRowLanes * ptx::kCopyBytes;
  }

 protected:
  // Gathers are rare, so nothing that follows from the lane should be kept between them.
  int lane_ = ptx::opaque(ptx::lane());
};

// `vecs(tile, first row)(step, lap)` is the shared address of this lane's vector.
template <class Tile>
struct LanesOf;

template <class Element, int kRows, int kColumns>
struct LanesOf<SharedTile<Element, kRows, kColumns>>
    : Lanes<std::conditional_t<sizeof(Element) == 1, uint8_t, uint16_t>, kColumns> {
  using Tile = SharedTile<Element, kRows, kColumns>;

  SOFTFUSE_DEVICE auto vecs(Tile& tile, int first_row) const {
    const uint32_t even =
        tile.panel_address(0, first_row) + swizzled_offset(kRows, this->row(0), this->byte(0));
    // A step is a swizzle atom, and a lap is half of a panel's row.
    const uint32_t odd = even ^ kPanelRowBytes / 2;
    return [=](int step, int lap) {
      return (lap % 2 == 0 ? even : odd) + step * kSwizzleAtomBytes + lap / 2 * Tile::kPanelBytes;
    };
  }
};

template <int kRows, int kColumns>
struct LanesOf<Fp8Tile<kRows, kColumns>> : Lanes<uint8_t, kColumns> {
  using Tile = Fp8Tile<kRows, kColumns>;

  SOFTFUSE_DEVICE auto vecs(Tile& tile, int first_row) const {
    return [first = tile.panel_address(0, first_row + this->row(0)) + this->byte(0)](int step,
                                                                                     int lap) {
      return first + Tile::offset(step * LanesOf::kStepRows, lap * LanesOf::kLapBytes);
    };
  }
};

inline constexpr int kRunRows = ptx::kWarpThreads;

// A run of rows, one for each lane. Dead rows, and columns past the last, become zeros.
struct RowSource {
  const std::byte* own_row;
  uint32_t live_rows;
  int columns;
  int64_t column_stride_bytes;
  bool is_vectorized;  // Rows are whole, aligned vectors of 16 bytes.
};

// Serves any rows, a run at a time.
template <class Tile>
class RunWalk : LanesOf<Tile> {
 public:
  // `first_row` is a multiple of the run's length.
  SOFTFUSE_DEVICE void start_copies(Tile& tile, int first_row, const RowSource& source) const {
    const auto destination = this->vecs(tile, first_row);
    if (!source.is_vectorized) return copy_elements(source, destination);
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
        ptx::cp_async(destination(step, lap), first + lap * Base::kLapBytes,
                      (live[lap] & 1U << step * Base::kStepRows) != 0);
      }
    }
  }

 private:
  using Base = LanesOf<Tile>;
  using Base::byte, Base::row, Base::kLaps;
  using Unit = typename Base::Unit;
  static constexpr int kSteps = kRunRows / Base::kStepRows;

  SOFTFUSE_DEVICE const std::byte* address_of(const RowSource& source, int step) const {
    return reinterpret_cast<const std::byte*>(
        __shfl_sync(ptx::kAllLanes, reinterpret_cast<uintptr_t>(source.own_row), row(step)));
  }

  SOFTFUSE_DEVICE void copy_elements(const RowSource& source, auto destination) const {
    constexpr int kUnits = ptx::kCopyBytes / sizeof(Unit);
#pragma unroll 1
    for (int vec = 0; vec < kSteps * kLaps; ++vec) {
      const int step = vec / kLaps;
      const int first = byte(vec % kLaps) / sizeof(Unit);
      const int count = (source.live_rows >> row(step) & 1) != 0 ? source.columns - first : 0;
      const std::byte* address = address_of(source, step) + first * source.column_stride_bytes;
      auto* units = static_cast<Unit*>(__cvta_shared_to_generic(destination(step, vec % kLaps)));
#pragma unroll 2
      for (int i = 0; i < kUnits; ++i, address += source.column_stride_bytes) {
        units[i] = i < count ? __ldg(reinterpret_cast<const Unit*>(address)) : Unit{0};
      }
    }
  }
};

// Where a lane's rows of four steps start, in vectors from some origin.
inline constexpr int kQuadRows = 4;
inline constexpr uint32_t kDeadRow = UINT32_MAX;
using RowQuad = Vec<uint32_t, kQuadRows>;
using RowList = RowQuad[ptx::kWarpThreads];

// Serves a whole tile of aligned rows from a list in shared memory. That takes one load where runs
// take eight shuffles, and each of either waits for hundreds of clocks while GEMMs run.
template <class Tile>
class ChunkWalk : LanesOf<Tile> {
  using Base = LanesOf<Tile>;

 public:
  using Base::kStepRows;

  // The first of the rows that this lane must list. The others follow `kStepRows` apart.
  SOFTFUSE_DEVICE int listed_row() const {
    return this->lane_ / kStepRows % kQuads * kQuadRows * kStepRows + this->lane_ % kStepRows;
  }

  // Returns whether all the tile's rows are live.
  SOFTFUSE_DEVICE bool list(RowList& rows, RowQuad own) const {
    rows[this->lane_] = own;
    __syncwarp();
    const auto& offsets = own.values;
    return __all_sync(ptx::kAllLanes,
                      max(max(offsets[0], offsets[1]), max(offsets[2], offsets[3])) != kDeadRow);
  }

  // Dead rows, and columns past the last, become zeros. A tile with neither takes a third of the
  // instructions, which leaves the consumers more of their schedulers' time.
  SOFTFUSE_DEVICE void start_copies(Tile& tile, const std::byte* origin, const RowList& rows,
                                    int columns, bool are_all_live) const {
    constexpr size_t kTileRowBytes = Base::kLaps * Base::kLapBytes;
    if (are_all_live && columns * sizeof(typename Base::Unit) == kTileRowBytes) {
      copy_rows<true>(tile, origin, rows, columns);
    } else {
      copy_rows<false>(tile, origin, rows, columns);
    }
  }

 private:
  static constexpr int kQuads = Tile::kRowCount / (kQuadRows * kStepRows);

  template <bool kIsWhole>
  SOFTFUSE_DEVICE void copy_rows(Tile& tile, const std::byte* origin, const RowList& rows,
                                 int columns) const {
    const auto destination = this->vecs(tile, 0);
    // Out of a shuffle, or ptxas would add the origin to each address anew.
    const auto* const first = reinterpret_cast<const std::byte*>(__shfl_sync(
        ptx::kAllLanes, reinterpret_cast<uintptr_t>(origin + this->byte(0)), this->lane_));
    const int row_bytes = columns * sizeof(typename Base::Unit);
    const uint32_t quads = ptx::shared_address(&rows[this->row(0)]);
    const auto load = [&](int quad) {
      return bits_as<RowQuad>(ptx::load_shared(quads + quad * kStepRows * sizeof(RowQuad)));
    };
    RowQuad next = load(0);
#pragma unroll
    for (int quad = 0; quad < kQuads; ++quad) {
      const RowQuad offsets = next;
      if (quad + 1 < kQuads) next = load(quad + 1);
#pragma unroll
      for (int i = 0; i < kQuadRows; ++i) {
        const std::byte* const source = first + uint64_t{offsets.values[i]} * ptx::kCopyBytes;
#pragma unroll
        for (int lap = 0; lap < Base::kLaps; ++lap) {
          ptx::cp_async(
              destination(quad * kQuadRows + i, lap), source + lap * Base::kLapBytes,
              kIsWhole || ((offsets.values[i] != kDeadRow) & (this->byte(lap) < row_bytes)));
        }
      }
    }
  }
};

}  // namespace softfuse::tile
