// The backward pass's tiles: they cover every visible score once, in an order that cannot deadlock.
#include <gtest/gtest.h>

#include <map>
#include <tuple>
#include <vector>

#include "arch/sm90/attention_backward/rounding_order.h"
#include "arch/sm90/attention_backward/tile_estimate.h"
#include "helpers/random.h"
#include "ops/attention/backward/aux_kernels/sequences.h"
#include "ops/attention/backward/block_list.h"

namespace softfuse::backward {
namespace {

class Case {
 public:
  explicit Case(Random& random) {
    const int sequences = random.between(1, 4);
    const bool is_packed = random.one_in(2);
    const auto make_side = [&](std::vector<int>& values) {
      const int length = random.between(0, 300);
      if (!is_packed) return Offsets{{}, sequences, length};
      values.push_back(0);
      for (int i = 0; i < sequences; ++i) values.push_back(values.back() + random.between(0, 300));
      const View<1> view{reinterpret_cast<std::byte*>(values.data()), {sizeof(int)}, DType::kInt32};
      return Offsets{view, sequences, values.back() + length};
    };
    const auto reach = [&] { return random.one_in(2) ? Band::kUnbounded : random.between(0, 200); };
    AttentionProblem& problem = params.problem;
    problem.batch = {make_side(queries_), make_side(keys_), {}};
    problem.mask.band = {reach(), reach()};
    problem.kv_heads = random.between(1, 2);
    problem.heads = random.between(1, 5) * problem.kv_heads;
    params.query_blocks = {Divisor(random.among({64, 128}))};

    magnitudes_.resize(size_t{1} * sequences * problem.kv_heads);
    params.magnitudes = magnitudes_.data();
    params.control = &control_;
    if (is_packed) {
      sequences_.resize(sequences + 1);
      params.sequences = sequences_.data();
      for (int index = 0; index <= sequences; ++index) ListSequences{params}.run(index);
    }
    const int first = random.between(0, sequences - 1);
    params.chunk =
        Chunk(problem.batch, params.sequences, {first, random.between(first + 1, sequences)});
  }

  int64_t count_scores() const {
    int64_t count = 0;
    for (int index = 0; index < params.chunk.size(); ++index) {
      const Sequence sequence = params.sequence(index);
      for (int query = 0; query < sequence.queries.size(); ++query) {
        const Range visible =
            params.problem.mask.band.visible(sequence.position(query), sequence.keys.size());
        count += std::max(visible.size(), 0);
      }
    }
    return count * params.problem.heads;
  }

  CommonParams params;

 private:
  std::vector<int> queries_;
  std::vector<int> keys_;
  std::vector<Sequence> sequences_;
  std::vector<Magnitudes> magnitudes_;
  Control control_{};
};

int64_t count_scores(const Work& work, int block, int block_rows) {
  const Range columns = work.others<false>(block, block_rows);
  int64_t count = 0;
  for (int row = work.rows.begin; row < work.rows.end; ++row) {
    const Range visible = work.kept_by(row);
    count +=
        std::max(std::min(visible.end, columns.end) - std::max(visible.begin, columns.begin), 0);
  }
  EXPECT_TRUE(work.blocks.visit<false>(block).is_partial ||
              count == int64_t{work.rows.size()} * block_rows);
  return count;
}

void expect_cover(const Case& tested, const Schedule& schedule) {
  int64_t scores = 0;
  std::map<std::tuple<int, int, int>, int> tiles_added;
  ASSERT_LE(schedule.count_work(tested.params), schedule.work_count);
  for (int work_index = 0; work_index < schedule.count_work(tested.params); ++work_index) {
    Work work;
    if (!schedule.find_work(tested.params, work_index, work)) continue;
    for (int step = 0; step < work.steps(); ++step) {
      const int block = work.block_of(step);
      scores += count_scores(work, block, tested.params.query_block_rows());
      if (schedule.side == Side::kQueries) continue;
      int& added = tiles_added[{work.view.index, work.other_head_of<false>(step), block}];
      const bool follows = work.blocks.visited_before.contains(block);
      ASSERT_EQ(added, follows ? work.tile : 0);
      added = work.tile + 1;
    }
  }
  EXPECT_EQ(scores, tested.count_scores());
}

Splits draw_splits(Random& random, const Case& tested) {
  const int group = tested.params.problem.group();
  return {ceil_div(group, random.between(1, group)), random.among({1, 1, 2, 3, 7})};
}

TEST(BackwardSchedule, CoversEveryScoreOnceAndInOrder) {
  for (int seed = 0; seed < 1000; ++seed) {
    SCOPED_TRACE(seed);
    Random random(seed);
    const Case tested(random);
    const Side side = random.among({Side::kQueries, Side::kKeys});
    Schedule schedule =
        make_schedule(tested.params, side, random.among({64, 128, 256}), random.between(1, 9),
                      side == Side::kKeys ? draw_splits(random, tested) : Splits{});
    schedule.section = random.between(1, 5);
    schedule.tiles_per_turn = random.between(1, 4);
    expect_cover(tested, schedule);
  }
}

// By side, sequence and head.
using Head = std::tuple<Side, int, int>;

// How many tiles each head group has that adds to a head.
std::map<Head, std::map<int, int>> count_tiles(const CommonParams& params,
                                               const Schedule& schedule) {
  std::map<Head, std::map<int, int>> tiles;
  for (int work_index = 0; work_index < schedule.count_work(params); ++work_index) {
    Work work;
    if (!schedule.find_work(params, work_index, work)) continue;
    ++tiles[{Side::kKeys, work.view.index - params.chunk.first, work.head}]
           [schedule.head_group_of(work)];
    for (int head = work.first_other_head; head < work.first_other_head + work.heads; ++head) {
      ++tiles[{Side::kQueries, work.view.index - params.chunk.first, head}]
             [schedule.head_group_of(work)];
    }
  }
  return tiles;
}

void expect_rounding(const CommonParams& params, const Schedule& schedule, bool has_dq) {
  auto tiles = count_tiles(params, schedule);
  std::map<Head, int> rows_done;
  int64_t rows = 0;
  const RoundingOrder order(params, schedule, has_dq);
  for (int index = 0; index < order.size(); ++index) {
    Rounding rounding{};
    if (!order.find(index, rounding)) continue;
    const Head head{rounding.side, rounding.sequence, rounding.head};
    std::map<int, int> awaited;
    for (int head_group = rounding.head_groups.begin; head_group < rounding.head_groups.end;
         ++head_group) {
      if (rounding.head_group_tiles > 0) awaited[head_group] = rounding.head_group_tiles;
    }
    ASSERT_EQ(awaited, tiles[head]);
    const Sequence sequence = params.sequence(rounding.sequence);
    const Range tokens = rounding.side == Side::kKeys ? sequence.keys : sequence.queries;
    ASSERT_EQ(rounding.rows.end, tokens.size() - rows_done[head]);
    rows_done[head] += rounding.rows.size();
    rows += rounding.rows.size();
  }
  for (int index = 0; index < params.chunk.size(); ++index) {
    if (has_dq) rows -= int64_t{params.sequence(index).queries.size()} * params.problem.heads;
    if (schedule.splits > 1)
      rows -= int64_t{params.sequence(index).keys.size()} * params.problem.kv_heads;
  }
  EXPECT_EQ(rows, 0);
}

TEST(BackwardSchedule, RoundsEveryRowOnceAndAfterItsTiles) {
  for (int seed = 0; seed < 1000; ++seed) {
    SCOPED_TRACE(seed);
    Random random(seed);
    const Case tested(random);
    expect_rounding(tested.params,
                    make_schedule(tested.params, Side::kKeys, 128, random.between(1, 9),
                                  draw_splits(random, tested)),
                    seed % 4 > 0);
  }
}

AttentionProblem dense_problem(int sequences, int queries, int keys, int heads, int dim = 64) {
  AttentionProblem problem;
  problem.batch = {{{}, sequences, queries}, {{}, sequences, keys}, {}};
  problem.heads = problem.kv_heads = heads;
  problem.dim = problem.dim_v = dim;
  return problem;
}

// In the order of the tiles of keys, for one head.
std::vector<int> count_listed_blocks(const AttentionProblem& problem, int block_rows) {
  CommonParams params;
  params.problem = problem;
  params.chunk = Chunk(problem.batch, nullptr, {0, 1});
  params.query_blocks = cut_into_blocks(problem, problem.batch.queries, block_rows);
  const Schedule schedule = make_schedule(params, Side::kKeys, fused::kTileKeys, 1);
  std::vector<int> counts;
  for (int index = 0; index < schedule.count_work(params); ++index) {
    Work work;
    EXPECT_TRUE(schedule.find_work(params, index, work));
    counts.push_back(QueryLister<Solo>(params, work, fused::kTileKeys).list(nullptr));
  }
  return counts;
}

TEST(BackwardSchedule, VisitsOnlyWhatATableKeepsAtAnyLength) {
  constexpr int kSide = 128;
  bool keeps[3][3] = {{true, false, false}, {false, true, false}, {false, true, true}};
  for (int length = 2 * kSide + 1; length <= 3 * kSide; ++length) {
    SCOPED_TRACE(length);
    AttentionProblem problem = dense_problem(1, length, length, 1);
    problem.mask.table_count = 1;
    problem.mask.tables[0] = {
        .states = {reinterpret_cast<std::byte*>(keeps), {0, 0, sizeof(keeps[0]), 1}, DType::kBool},
        .block_queries = Divisor(kSide),
        .block_keys = Divisor(kSide)};
    const int last = ceil_div(length - 2 * kSide, 64);
    EXPECT_EQ(count_listed_blocks(problem, 128), (std::vector{1, 2, 1}));
    EXPECT_EQ(count_listed_blocks(problem, 64), (std::vector{2, 2 + last, last}));
  }
}

int count_head_splits(int sequences, int tokens, int kv_heads, int group) {
  AttentionProblem problem = dense_problem(sequences, tokens, tokens, kv_heads, 128);
  problem.heads *= group;
  problem.q.dtype = DType::kBFloat16;
  problem.mask.band.right = 0;
  const int64_t tiles = int64_t{sequences} * kv_heads * ceil_div(tokens, fused::kTileKeys);
  return fused::TileEstimate(problem, {128, 128, 64, 2, 1, 2}).count_head_splits(tiles, 132);
}

TEST(HeadSplits, AreMadeOnlyWhereTheyPayForTheirSums) {
  EXPECT_EQ(count_head_splits(8, 239, 10, 4), 1);
  EXPECT_EQ(count_head_splits(1, 202, 2, 16), 16);
  EXPECT_EQ(count_head_splits(1, 15000, 8, 4), 1);
  // Its tiles would outlast L2.
  EXPECT_EQ(count_head_splits(1, 20000, 8, 4), 2);
}

TEST(HeadSplits, NeedNotDivideTheGroupButLeaveNoneEmpty) {
  EXPECT_EQ(count_head_splits(1, 2199, 4, 7), 4);
  for (int group = 1; group < 80; ++group) {
    const int splits = count_head_splits(2, 500, 1, group);
    EXPECT_LT((splits - 1) * ceil_div(group, splits), group);
  }
}

TEST(QuerySplits, FillTheWorkersThatFewKeysLeaveIdle) {
  EXPECT_EQ(count_query_splits(dense_problem(1, 1 << 20, 77, 1), 128, 132), 132);
  EXPECT_EQ(count_query_splits(dense_problem(2, 4096, 77, 8), 128, 132), 8);
  // Two waves of 120 thirds, where 80 whole tiles would take one.
  EXPECT_EQ(count_query_splits(dense_problem(8, 16384, 77, 10), 128, 132), 3);
}

TEST(QuerySplits, AreLeftOutWhereTheyGainNothing) {
  EXPECT_EQ(count_query_splits(dense_problem(4, 4096, 4096, 16), 128, 132), 1);
  EXPECT_EQ(count_query_splits(dense_problem(1, 300, 77, 1), 128, 132), 1);
  EXPECT_EQ(count_query_splits(dense_problem(0, 300, 77, 1), 128, 132), 1);
  AttentionProblem windowed = dense_problem(1, 4096, 4096, 1);
  windowed.mask.band = {200, 0};
  EXPECT_EQ(count_query_splits(windowed, 128, 132), 1);
}

TEST(QuerySplits, TakeAtMost128MiB) {
  const int splits = count_query_splits(dense_problem(1, 1 << 22, 128, 1, 1024), 128, 1000);
  EXPECT_EQ(size_t{1} * splits * 128 * 2048 * sizeof(float), size_t{128} << 20);
}

}  // namespace
}  // namespace softfuse::backward
