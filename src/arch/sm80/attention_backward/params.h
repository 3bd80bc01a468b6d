// The table of backward kernels for Ampere and later GPUs, and what the host hands to them.
#pragma once

#include <array>

#include "arch/cuda/attention/variants.h"
#include "arch/sm80/tile/stages.h"
#include "ops/attention/backward/work.h"

namespace softfuse::backward::sm80 {

// The gradients that a kernel's tiles sum. Tiles of keys can sum both, in five products and in no
// fixed order. One side after the other takes seven, and gives the same bits on every run.
enum class GradientSet : uint8_t { kQueries, kKeys, kBoth };

constexpr Side side_of(GradientSet gradient_set) {
  return gradient_set == GradientSet::kQueries ? Side::kQueries : Side::kKeys;
}

struct Shape {
  // Both sides' rows come in slices, and it computes the scores again for each part of a gradient's
  // columns. So it serves any head, and float32.
  constexpr bool is_wide() const { return row_bytes == 0; }
  constexpr int rows() const { return warps / (has_pairs ? 2 : 1) * m_tiles * kWarpRows; }
  // For a block's weights and the slopes of their cap, in 16 bits.
  constexpr int handover_bytes() const { return has_pairs ? 4 * rows() * block_rows : 0; }

  // A stage of queries ends with their lse and delta. A whole step is long enough to cover a copy.
  constexpr mma::Footprint footprint(GradientSet gradient_set) const {
    if (is_wide()) {
      return {mma::kHeaderBytes, (rows() + block_rows) * mma::kSliceBytes, max_ctas};
    }
    const int gradient_bytes = gradient_set == GradientSet::kBoth ? rows() * kPanelRowBytes : 0;
    return {mma::kHeaderBytes + 2 * rows() * row_bytes + handover_bytes() + gradient_bytes,
            2 * block_rows * row_bytes +
                (gradient_set == GradientSet::kQueries ? 0 : kSwizzleAtomBytes),
            max_ctas, /*max_stages=*/2};
  }

  int row_bytes;  // Of the longest that it holds at once. Shorter ones are padded with zeros.
  int warps;
  int m_tiles;     // Of 16 rows of the tile, for each warp
  int block_rows;  // Of the other side
  int max_ctas;    // That a multiprocessor's registers hold
  // Two warps share their keys and sum one gradient each, so each has room for twice the rows.
  bool has_pairs = false;
};

// For each duty; the last two share their blocks. The first row that fits is the fastest.
inline constexpr std::array kShapes = {
    std::array{Shape{128, 4, 2, 64, 2}, Shape{128, 4, 2, 32, 2}, Shape{128, 4, 2, 32, 2}},
    std::array{Shape{256, 4, 2, 32, 2}, Shape{256, 4, 1, 64, 2}, Shape{256, 8, 1, 64, 1}},
    std::array{Shape{512, 8, 1, 32, 1}, Shape{512, 8, 1, 32, 1, true},
               Shape{512, 8, 1, 32, 1, true}},
    std::array{Shape{0, 8, 1, 64, 1}, Shape{0, 8, 1, 64, 1}, Shape{}}};
inline constexpr int kWideShape = 3;

constexpr const Shape& shape_of(int index, GradientSet gradient_set) {
  return kShapes[index][static_cast<size_t>(gradient_set)];
}

// The queries' sums lie in patches of 16 rows, as [value][lane] of a warp's accumulator.
inline constexpr int kDqTileColumns = 32;
inline constexpr int kDqTileFloats = kWarpRows * kDqTileColumns;

// What a thread keeps of its sums while it sets them aside, at most.
inline constexpr int kFlushFloats = 128;

struct Params : CommonParams {
  GradientSet gradient_set;
  Schedule schedule;
  // q and the upstream out, or k and v.
  View<4> own[2];
  View<4> other[2];
  int stages;
  float* flushed;   // A tile for each block, if any is long enough
  float* dq_accum;  // [head][slot][16 rows][patch], for both duties at once
};

// Each is compiled in a file of its own. Biased scores include the modified ones.
template <int kShape, cuda::Scores kScores>
void launch_tiles(const Params& params, int workers, void* stream);

void launch_rounding(const Params& params, int columns, void* stream);

}  // namespace softfuse::backward::sm80
