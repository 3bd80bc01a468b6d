// The loss's plans and a GEMM's tiles, at sizes that no test could run.
#include <gtest/gtest.h>

#include <map>
#include <set>

#include "base/gemm_shape.h"
#include "helpers/random.h"
#include "ops/vocab/plan.h"

namespace softfuse::vocab {
namespace {

constexpr HeadForm kInPlace{{DType::kBFloat16}, 192, true};
constexpr Abilities kHopper{kInPlace, kInPlace, 66, true};

Problem random_problem(Random& random) {
  Problem problem;
  problem.positions = random.between(1, random.among({300, 20'000, 400'000}));
  problem.vocab_size = random.between(1, random.among({1'000, 60'000, 1'000'000}));
  problem.hidden_size = random.between(1, random.among({100, 5'000, 20'000}));
  problem.weight.first.dtype = DType::kBFloat16;
  problem.wanted = {!random.one_in(4), !random.one_in(4), random.one_in(4)};
  problem.objective =
      random.among({Objective::kCrossEntropy, Objective::kLogProbs, Objective::kDivergence});
  if (problem.has_ids()) problem.id_count = random.among({1, 64, 4096});
  if (problem.has_teacher()) problem.teacher.hidden_size = random.between(1, 20'000);
  problem.may_keep_logits = !random.one_in(4);
  if (!problem.has_ids() && random.one_in(2)) {
    problem.may_start_gradients = true;
    problem.hidden_size = round_up(problem.hidden_size, RunningSums::kRunColumns);
  }
  problem.scratch_limit = static_cast<size_t>(random.between(128, 2048)) << 20;
  return problem;
}

// Returns how many chunks are borrowed.
int check_buffers(const Plan& plan) {
  const Problem& problem = plan.problem();
  const size_t row_bytes = size_t{2} * problem.hidden_size;
  const size_t chunk_bytes =
      size_t{2} * plan.chunking().chunk_tokens * plan.chunking().chunk_columns;
  std::set<size_t> starts[2];
  for (int chunk = 0; chunk < plan.token_blocks() * plan.vocab_blocks(); ++chunk) {
    const int vocab_block = chunk / plan.token_blocks();
    const Plan::Buffer buffer = plan.buffer_of(chunk % plan.token_blocks(), vocab_block);
    if (!buffer.is_kept) continue;
    auto& others = starts[buffer.is_borrowed ? 1 : 0];
    const auto next = others.lower_bound(buffer.offset - std::min(buffer.offset, chunk_bytes - 1));
    EXPECT_TRUE(next == others.end() || *next >= buffer.offset + chunk_bytes) << "chunks overlap";
    others.insert(buffer.offset);
    EXPECT_LE(buffer.offset + chunk_bytes,
              buffer.is_borrowed ? problem.vocab_size * row_bytes : plan.layout().segments);
    const size_t written_bytes =
        (vocab_block + size_t{1}) * plan.chunking().chunk_columns * row_bytes;
    EXPECT_TRUE(!buffer.is_borrowed || buffer.offset >= written_bytes) << "a chunk is written over";
  }
  return static_cast<int>(starts[1].size());
}

TEST(LossPlan, StaysWithinItsLimitAndKeepsChunksApart) {
  int borrowed = 0;
  int early_blocks = 0;
  for (int seed = 0; seed < 300; ++seed) {
    SCOPED_TRACE(seed);
    Random random(seed);
    const Problem problem = random_problem(random);
    const Plan forward = Plan::choose(problem, kHopper, Pass::kForward);
    const size_t room = problem.scratch_limit - Saved::bytes_for(problem);
    EXPECT_LE(forward.workspace_bytes(), room);
    if (problem.has_ids() && forward.vocab_blocks() > 1) {
      EXPECT_EQ(forward.chunking().chunk_columns % kInvariantColumns, 0);
    }
    if (!problem.wants_gradient()) continue;
    EXPECT_LE(forward.for_backward().workspace_bytes(), room);
    if (forward.early_blocks() == 0) borrowed += check_buffers(forward);
    early_blocks += forward.early_blocks();
  }
  EXPECT_GT(early_blocks, 100);
  EXPECT_GT(borrowed, 100);
}

TEST(LossPlan, ADistillationStepOfALargeModelComputesNoLogitTwice) {
  Problem problem;
  problem.objective = Objective::kDivergence;
  problem.positions = problem.hidden_size = problem.teacher.hidden_size = 4096;
  problem.vocab_size = 128'256;
  problem.weight.first.dtype = DType::kBFloat16;
  problem.wanted = {.hidden = true, .weight = true};
  problem.may_keep_logits = true;
  problem.scratch_limit = 1 << 30;
  const Plan plan = Plan::choose(problem, kHopper, Pass::kForward);
  EXPECT_GE(plan.stored(Pass::kForward).columns, problem.vocab_size);
  EXPECT_EQ(plan.kept_chunks(), plan.token_blocks() * plan.vocab_blocks())
      << plan.describe() << plan.describe_stored();
}

TEST(LossPlan, AMeanOverAnyNumberOfTokensComputesNoLogitTwice) {
  for (const int tokens : {256, 16'384, 81'920, 1'000'000}) {
    Problem problem;
    problem.positions = tokens;
    problem.hidden_size = 4096;
    problem.vocab_size = 128'256;
    problem.weight.first.dtype = DType::kBFloat16;
    problem.wanted = {.hidden = true, .weight = true};
    problem.may_keep_logits = problem.may_start_gradients = true;
    problem.scratch_limit = 1 << 30;
    const Plan plan = Plan::choose(problem, kHopper, Pass::kForward);
    EXPECT_EQ(plan.kept_chunks(), plan.token_blocks() * plan.vocab_blocks()) << plan.describe();
  }
}

TEST(LossPlan, AFloat32HeadOfFewTokensComputesNoLogitTwice) {
  constexpr HeadForm kInPlanes{{DType::kBFloat16, 3}, 128, false};
  Problem problem;
  problem.positions = 2048;
  problem.hidden_size = 4096;
  problem.vocab_size = 128'256;
  problem.weight.first.dtype = DType::kFloat32;
  problem.wanted = {.hidden = true, .weight = true};
  problem.may_keep_logits = true;
  problem.scratch_limit = 1 << 30;
  const Plan plan = Plan::choose(problem, {kInPlanes, kInPlanes, 66, false}, Pass::kForward);
  EXPECT_EQ(plan.kept_chunks(), plan.token_blocks() * plan.vocab_blocks()) << plan.describe();
}

TEST(GemmTiling, CoversEveryTileAndItsDepthOnce) {
  for (int seed = 0; seed < 300; ++seed) {
    SCOPED_TRACE(seed);
    Random random(seed);
    const int count = random.between(0, 9'000);
    const GemmShape shape{{random.between(1, 9'000), &count, random.between(0, 300)},
                          random.between(1, 3'000),
                          {random.between(1, 30'000)},
                          random.between(1, 5)};
    const int width = random.among({128, 192, 224, 256});
    const GemmTiling tiling(shape, width);
    std::map<std::pair<int, int>, int> depths;
    for (int index = 0; index < tiling.count(); ++index) {
      const GemmTile tile = tiling[index];
      ASSERT_TRUE(tile.row % kGemmTileSize == 0 && tile.row < shape.rows.value());
      ASSERT_TRUE(tile.column % width == 0 && tile.column < shape.columns);
      int& depth = depths[{tile.row, tile.column}];
      ASSERT_EQ(tiling.depth_of(tile).begin, depth);
      depth = tiling.depth_of(tile).end;
    }
    EXPECT_EQ(depths.size(),
              ceil_div(shape.rows.value(), kGemmTileSize) * ceil_div(shape.columns, width));
    for (const auto& [place, depth] : depths) ASSERT_EQ(depth, shape.depth.limit);
  }
}

}  // namespace
}  // namespace softfuse::vocab
