// Describes [sequence, token, head, column] tensors, and matrices, to the TMA unit.
#pragma once

#include <cuda.h>

#include "arch/cuda/repack.h"
#include "base/matrix.h"

namespace softfuse::cuda {

// One copy brings a panel of `tokens` x `heads` rows, out of a frame of `frame_tokens`.
struct RowBox {
  int heads;
  int tokens;
  int frame_tokens;
  bool rounds_to_tf32 = false;  // To nearest
};

// The map has the token axis twice: once for a run's first token, and once for the distance from
// it. Negative distances are out of bounds, and TMA fills them with zeros. So a copy can take any
// run of tokens and no others, and dead rows never reach shared memory: see `tile::load_rows`.
CUtensorMap make_row_map(const View<4>& view, const std::array<int, 4>& shape, const RowBox& box);

struct PageBox {
  int slots;
  int columns;
  bool is_swizzled;
};

// For a cache of `shape` = [pages, slots, heads, columns]. The axes of the map are column, slot,
// head and page.
CUtensorMap make_page_map(const View<4>& cache, const std::array<int, 4>& shape, PageBox box);

// The axes of the map are column, row, panel and plane. A matrix uses its first or its third.
struct MatrixMap {
  CUtensorMap map;
  bool is_paneled;
};

// For 16-bit elements. A box is `box_rows` rows of a panel.
MatrixMap make_matrix_map(const Matrix& matrix, int box_rows);

}  // namespace softfuse::cuda
