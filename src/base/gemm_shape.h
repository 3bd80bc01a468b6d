// The extent of a large GEMM, its tiles, their order, and the parts that it leaves out.
#pragma once

#include "base/range.h"

namespace softfuse {

// A tile has up to this many rows, and sparsity comes in square tiles of this side.
inline constexpr int kGemmTileSize = 256;

// Which axis of a GEMM an operand's rows run along. The depth is its K axis.
enum class Along : uint8_t { kDepth, kResult };

// A size that the host may know only a limit of: the part of a count that lies from `first` on.
struct Extent {
  SOFTFUSE_INLINE int value() const { return count ? clamp(*count - first, 0, limit) : limit; }

  int limit = 0;
  const int* count = nullptr;
  int first = 0;
};

// A byte for each square tile of a matrix: 0 if the tile is left out. If null, all are needed.
struct NeededTiles {
  SOFTFUSE_INLINE uint8_t& at(int row, int column) const {
    return flags[row / kGemmTileSize * row_stride + column / kGemmTileSize * column_stride];
  }
  SOFTFUSE_INLINE bool has(int row, int column) const {
    return flags == nullptr || at(row, column) != 0;
  }

  NeededTiles from(int row, int column) const {
    return {flags ? &at(row, column) : nullptr, row_stride, column_stride};
  }
  NeededTiles transposed() const { return {flags, column_stride, row_stride}; }

  uint8_t* flags = nullptr;
  int64_t row_stride = 0;
  int64_t column_stride = 0;
};

struct GemmShape {
  Extent rows;
  int columns = 0;
  Extent depth;
  int splits = 1;  // Split-K. Each has a result of its own.
  NeededTiles of_left{};
  NeededTiles of_result{};
};

struct GemmTile {
  int row;
  int column;
  int split;
};

// Tiles run down a band of rows and then across it, so that those in flight share their operands.
class GemmTiling {
 public:
  // Reads the extents.
  SOFTFUSE_INLINE GemmTiling(const GemmShape& shape, int tile_columns,
                             int tile_rows = kGemmTileSize)
      : shape_(shape), tile_columns_(tile_columns), tile_rows_(tile_rows) {}

  SOFTFUSE_INLINE int count() const { return down_ * across_ * shape_.splits; }

  SOFTFUSE_INLINE GemmTile operator[](int index) const {
    const int split = index / (down_ * across_);
    index -= split * down_ * across_;
    const int band_start = index / (band_ * across_) * band_;
    const int height = min(band_, down_ - band_start);
    index -= band_start * across_;
    return {(band_start + index % height) * tile_rows_, index / height * tile_columns_, split};
  }

  SOFTFUSE_INLINE bool is_wanted(GemmTile tile) const {
    const int last_column = min(tile.column + tile_columns_, shape_.columns) - 1;
    return shape_.of_result.has(tile.row, tile.column) ||
           shape_.of_result.has(tile.row, last_column);
  }

  // It begins at a k-tile.
  SOFTFUSE_INLINE Range depth_of(GemmTile tile) const {
    const int share = ceil_div(depth_, shape_.splits * kGemmTileSize) * kGemmTileSize;
    return {min(tile.split * share, depth_), min((tile.split + 1) * share, depth_)};
  }

 private:
  // About as high as the tiles in flight are wide. A higher band pays if L2 can hold its rows.
  static constexpr int kMinBand = 8;
  static constexpr int kCachedElements = 6 << 20;

  const GemmShape& shape_;
  int tile_columns_;
  int tile_rows_;
  int depth_ = shape_.depth.value();
  int down_ = ceil_div(shape_.rows.value(), tile_rows_);
  int across_ = ceil_div(shape_.columns, tile_columns_);
  // Where it holds the whole right operand, whole rows of the result are written together.
  int band_ = int64_t{depth_} * shape_.columns <= kCachedElements
                  ? 1
                  : max(kMinBand * kGemmTileSize, kCachedElements / max(depth_, kGemmTileSize)) /
                        tile_rows_;
};

}  // namespace softfuse
