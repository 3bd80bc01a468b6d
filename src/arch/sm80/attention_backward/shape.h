// A row of the table of portable backward kernels.
#pragma once

#include "arch/cuda/attention/variants.h"
#include "arch/sm80/tile/stages.h"
#include "ops/attention/backward/work.h"

namespace softfuse::backward::sm80 {

using cuda::kNone;

// The gradients that a kernel's tiles sum. Tiles of keys can sum dQ too, in five GEMMs and no fixed
// order. One side after the other takes seven, and gives the same bits on every run.
enum class GradientSet : uint8_t { kQueries, kKeys, kBoth };

constexpr Side side_of(GradientSet gradient_set) {
  return gradient_set == GradientSet::kQueries ? Side::kQueries : Side::kKeys;
}

struct Shape {
  // Both sides' rows come in slices, and it computes the scores again for each part of a gradient's
  // columns. So it serves any head dim, and float32.
  constexpr bool is_wide() const { return row_bytes == 0; }
  constexpr int rows() const { return warps / (has_pairs ? 2 : 1) * m_tiles * kWarpRows; }
  // For a block's P, and its derivatives, in 16 bits.
  constexpr int handover_bytes() const {
    return has_pairs ? (has_derivatives ? 4 : 2) * rows() * block_rows : 0;
  }

  // A modifier's derivatives leave a pair no registers for a second M tile.
  constexpr Shape for_scores(cuda::Scores scores) const {
    Shape shape = *this;
    shape.has_derivatives = has_modifier(scores);
    if (shape.has_derivatives && has_pairs && m_tiles > 1) {
      shape.m_tiles /= 2;
      shape.has_pairs = false;
    }
    return shape;
  }

  // A stage of queries ends with their lse and delta. A whole step is long enough to cover a copy.
  constexpr mma::Footprint footprint(GradientSet gradient_set) const {
    if (is_wide()) {
      return {mma::kHeaderBytes, (rows() + block_rows) * mma::kSliceBytes, max_ctas};
    }
    const int gradient_bytes = gradient_set == GradientSet::kBoth ? rows() * kPanelRowBytes : 0;
    return {mma::kHeaderBytes + 2 * rows() * row_bytes + handover_bytes() + gradient_bytes,
            2 * block_rows * row_bytes +
                (gradient_set == GradientSet::kQueries ? 0 : kSwizzleAtomBytes),
            max_ctas, /*min_stages=*/2, /*max_stages=*/2};
  }

  int row_bytes;  // Of the longest that it holds at once. Shorter ones are padded with zeros.
  int warps;
  int m_tiles;     // Of 16 rows of the tile, for each warp
  int block_rows;  // Of the other side
  int max_ctas;    // As many as an SM's registers hold
  // Two warps share their keys and sum one gradient each, so each has room for twice the rows.
  bool has_pairs = false;
  bool has_derivatives = false;
};

struct Variant {
  Shape shapes[3];  // For each set of gradients. The last two have the same blocks.
  cuda::LocalBytes local_bytes;
};

}  // namespace softfuse::backward::sm80
