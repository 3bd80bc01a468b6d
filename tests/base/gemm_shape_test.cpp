#include "base/gemm_shape.h"

#include <gtest/gtest.h>

#include <set>
#include <tuple>

namespace softfuse {
namespace {

void expect_each_tile_once(const GemmShape& shape, int tile_columns, int tile_rows) {
  const GemmTiling tiling(shape, tile_columns, tile_rows);
  std::multiset<std::tuple<int, int, int>> found;
  for (int index = 0; index < tiling.count(); ++index) {
    const GemmTile tile = tiling[index];
    found.emplace(tile.row, tile.column, tile.split);
  }
  decltype(found) expected;
  for (int split = 0; split < shape.splits; ++split) {
    for (int row = 0; row < shape.rows.limit; row += tile_rows) {
      for (int column = 0; column < shape.columns; column += tile_columns)
        expected.emplace(row, column, split);
    }
  }
  EXPECT_EQ(found, expected);
}

TEST(GemmTiling, HasEachTileOnce) {
  for (const int rows : {1, 129, 300, 5000}) {
    // The first fits L2, and the others have bands of several heights.
    for (const int depth : {64, 2000, 50000}) {
      const GemmShape shape{.rows = {rows}, .columns = 7001, .depth = {depth}, .splits = 2};
      expect_each_tile_once(shape, 192, kGemmTileSize);
      expect_each_tile_once(shape, 2 * 192, kGemmTileSize / 2);
    }
  }
}

}  // namespace
}  // namespace softfuse
