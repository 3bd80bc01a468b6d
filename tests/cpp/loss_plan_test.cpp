// The loss's plans and a product's tiles, at sizes that no test could run.
#include <gtest/gtest.h>

#include <map>
#include <set>

#include "base/gemm_shape.h"
#include "ops/vocab/plan.h"
#include "random.h"

namespace softfuse::loss {
namespace {

constexpr Abilities kHopper{{DType::kBFloat16}, 192, 66, true, true};

Problem random_problem(Random& random) {
  Problem problem;
  problem.positions = random.between(1, random.among({300, 20'000, 400'000}));
  problem.words = random.between(1, random.among({1'000, 60'000, 1'000'000}));
  problem.width = random.between(1, random.among({100, 5'000, 20'000}));
  problem.weight.first.dtype = DType::kBFloat16;
  problem.wanted = {!random.one_in(4), !random.one_in(4), random.one_in(4)};
  problem.may_keep_logits = !random.one_in(4);
  problem.scratch_limit = static_cast<size_t>(random.between(128, 2048)) << 20;
  return problem;
}

// Returns how many cells are borrowed.
int check_slots(const Plan& plan) {
  const Problem& problem = plan.problem();
  const size_t row_bytes = size_t{2} * problem.width;
  const size_t cell_bytes = size_t{2} * plan.cut().block_tokens * plan.cut().chunk_columns;
  std::set<size_t> starts[2];
  for (int cell = 0; cell < plan.blocks() * plan.chunks(); ++cell) {
    const int chunk = cell / plan.blocks();
    const Plan::Slot slot = plan.slot_of(cell % plan.blocks(), chunk);
    if (!slot.is_kept) continue;
    auto& others = starts[slot.is_borrowed ? 1 : 0];
    const auto next = others.lower_bound(slot.offset - std::min(slot.offset, cell_bytes - 1));
    EXPECT_TRUE(next == others.end() || *next >= slot.offset + cell_bytes) << "cells overlap";
    others.insert(slot.offset);
    EXPECT_LE(slot.offset + cell_bytes,
              slot.is_borrowed ? problem.words * row_bytes : plan.layout().segments);
    const size_t written_bytes = (chunk + size_t{1}) * plan.cut().chunk_columns * row_bytes;
    EXPECT_TRUE(!slot.is_borrowed || slot.offset >= written_bytes) << "a cell is written over";
  }
  return static_cast<int>(starts[1].size());
}

TEST(LossPlan, StaysWithinItsLimitAndKeepsCellsApart) {
  int borrowed = 0;
  for (int seed = 0; seed < 300; ++seed) {
    SCOPED_TRACE(seed);
    Random random(seed);
    const Problem problem = random_problem(random);
    const Plan forward = Plan::choose(problem, kHopper, Pass::kForward);
    const size_t room = problem.scratch_limit - Saved::bytes_for(problem);
    EXPECT_LE(forward.workspace_bytes(), room);
    if (!problem.wants_gradient()) continue;
    EXPECT_LE(forward.for_backward().workspace_bytes(), room);
    borrowed += check_slots(forward);
  }
  EXPECT_GT(borrowed, 100);
}

TEST(ProductTiling, CoversEveryTileAndItsDepthOnce) {
  for (int seed = 0; seed < 300; ++seed) {
    SCOPED_TRACE(seed);
    Random random(seed);
    const int count = random.between(0, 9'000);
    const ProductShape shape{{random.between(1, 9'000), &count, random.between(0, 300)},
                             random.between(1, 3'000),
                             {random.between(1, 30'000)},
                             random.between(1, 5)};
    const int width = random.among({128, 192, 224, 256});
    const ProductTiling tiling(shape, width);
    std::map<std::pair<int, int>, int> depths;
    for (int index = 0; index < tiling.count(); ++index) {
      const ProductTile tile = tiling[index];
      ASSERT_TRUE(tile.row % kSquare == 0 && tile.row < shape.rows.value());
      ASSERT_TRUE(tile.column % width == 0 && tile.column < shape.columns);
      int& depth = depths[{tile.row, tile.column}];
      ASSERT_EQ(tiling.depth_of(tile).begin, depth);
      depth = tiling.depth_of(tile).end;
    }
    EXPECT_EQ(depths.size(),
              ceil_div(shape.rows.value(), kSquare) * ceil_div(shape.columns, width));
    for (const auto& [place, depth] : depths) ASSERT_EQ(depth, shape.depth.limit);
  }
}

}  // namespace
}  // namespace softfuse::loss
