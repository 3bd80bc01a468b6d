// The planner and the schedule, run on the host as a GPU would run them.
#include <gtest/gtest.h>

#include <algorithm>
#include <numeric>
#include <set>
#include <tuple>
#include <vector>

#include "helpers/random.h"
#include "ops/attention/schedule/find_work.h"
#include "ops/attention/schedule/layout.h"
#include "ops/attention/schedule/planner.h"

namespace softfuse {
namespace {

constexpr KernelShape kHopper{132, 128, 64, 128, 128};

View<1> view_of(std::vector<int>& values) {
  return {reinterpret_cast<std::byte*>(values.data()), {sizeof(int)}, DType::kInt32};
}

struct Lengths {
  int queries;
  int keys;
};

class Case {
 public:
  Case(int kv_heads, int group, Band band) {
    problem.heads = kv_heads * group;
    problem.kv_heads = kv_heads;
    problem.mask.band = band;
  }

  void make_dense(int size, Lengths lengths) {
    problem.batch = {{{}, size, lengths.queries}, {{}, size, lengths.keys}, {}};
  }

  void make_paged(const std::vector<Lengths>& sequences, int padding) {
    int longest = 0;
    for (const auto [queries, keys] : sequences) {
      offsets.push_back(offsets.back() + queries);
      key_lengths_.push_back(keys);
      longest = max(longest, keys);
    }
    const auto size = static_cast<int>(sequences.size());
    problem.batch = {{view_of(offsets), size, offsets.back() + padding},
                     {{}, size, longest},
                     view_of(key_lengths_)};
    problem.pages.page_size = Divisor(1);
  }

  // In the order of their work indices.
  std::vector<Work> list_work(const KernelShape& kernel_shape) {
    Workspace layout;
    ScheduleLayout sized(problem, kernel_shape, 0, layout);
    workspace_.assign(layout.bytes(), std::byte{0xFF});
    layout.place({workspace_.data(), workspace_.size()});
    schedule = static_cast<const Schedule&>(sized);
    entry_limit = sized.entry_limit;
    if (schedule.planning == Planning::kPlanner) state = plan_on_host(schedule, problem);
    std::vector<Work> list;
    for (Work work; find_work(schedule, problem, static_cast<int>(list.size()),
                              kernel_shape.block_keys, work);) {
      list.push_back(work);
    }
    return list;
  }

  // After `list_work`.
  std::vector<SplitQuery> list_split_queries() const {
    if (schedule.split_row_limit == 0) return {};
    const SplitQueries queries(schedule, problem);
    std::vector<SplitQuery> list(queries.size());
    for (int i = 0; i < queries.size(); ++i) list[i] = queries[i];
    return list;
  }

  AttentionProblem problem;
  std::vector<int> offsets{0};
  Schedule schedule;
  int entry_limit = 0;
  PlannerState state{};

 private:
  std::vector<int> key_lengths_;
  std::vector<std::byte> workspace_;
};

void expect_unmasked_blocks_to_need_no_mask(const Work& work, Range visible, int block_keys) {
  const Range blocks = work.blocks.full;
  if (blocks.size() <= 0) return;
  ASSERT_GE(work.blocks.keys.begin + blocks.begin * block_keys, visible.begin);
  ASSERT_LE(work.blocks.keys.begin + blocks.end * block_keys,
            min(visible.end, work.blocks.keys.end));
}

// Every row meets each of its keys once, and its KV splits go where the combine will look for them.
void expect_exact_cover(Case& tested, const KernelShape& kernel_shape) {
  const AttentionProblem& problem = tested.problem;
  const std::vector<Work> list = tested.list_work(kernel_shape);
  const Schedule& schedule = tested.schedule;
  ASSERT_LE(std::ssize(list), schedule.work_limit);
  ASSERT_LE(tested.state.split_rows, schedule.split_row_limit);
  ASSERT_LE(tested.state.queue_entries[kPrefills] + tested.state.queue_entries[kDecodes],
            tested.entry_limit);

  struct Row {
    int visible = -1;
    int seen = 0;
    std::set<int> starts;
    std::vector<int> partial_rows;
    int visits = 0;
  };
  std::vector<Row> rows(int64_t{problem.batch.query_count()} * problem.heads);
  const auto row_at = [&](int sequence, int token, int head) -> Row& {
    const int outer = problem.batch.is_packed() ? 0 : sequence;
    return rows.at((outer * problem.batch.queries.tokens + token) * problem.heads + head);
  };
  for (const Work& work : list) {
    const Sequence& sequence = work.sequence;
    ASSERT_LE(work.queries.size() << work.shape.heads_log2, kernel_shape.tile_rows);
    ASSERT_EQ(work.blocks.count, count_blocks(work.blocks.keys, kernel_shape.block_keys));
    ASSERT_GE(work.blocks.keys.begin,
              problem.mask.band.visible(sequence.position(0), sequence.keys.size()).begin);
    ASSERT_LE(work.blocks.keys.end, sequence.keys.size());
    for (int query = work.queries.begin; query < work.queries.end; ++query) {
      const Range visible =
          problem.mask.band.visible(sequence.position(query), sequence.keys.size());
      expect_unmasked_blocks_to_need_no_mask(work, visible, kernel_shape.block_keys);
      const Range seen{max(visible.begin, work.blocks.keys.begin),
                       min(visible.end, work.blocks.keys.end)};
      for (int head = 0; head < work.heads; ++head) {
        ASSERT_EQ((work.first_head + head) / problem.group(), work.kv_head);
        Row& row = row_at(sequence.index, sequence.queries.begin + query, work.first_head + head);
        row.visible = visible.size();
        row.seen += max(seen.size(), 0);
        ++row.visits;
        ASSERT_TRUE(seen.size() <= 0 || row.starts.insert(seen.begin).second);
        if (work.is_partial)
          row.partial_rows.push_back(work.partial.row(query - work.queries.begin, head));
      }
    }
  }

  std::set<int> used;
  for (const SplitQuery query : tested.list_split_queries()) {
    for (int head = 0; head < problem.heads; ++head) {
      Row& row = row_at(query.sequence, query.token, head);
      for (int split = 0; split < query.splits; ++split) {
        const int place = query.first_row + split * problem.heads + head;
        ASSERT_TRUE(used.insert(place).second && place < schedule.split_row_limit);
        ASSERT_EQ(std::erase(row.partial_rows, place), 1);
      }
      row.visits -= query.splits - 1;
    }
  }
  for (const Row& row : rows) {
    ASSERT_EQ(row.seen, row.visible);
    ASSERT_EQ(row.visits, 1);
    ASSERT_TRUE(row.partial_rows.empty());
  }
}

TEST(Schedule, CoversEveryRowAndKeyOnce) {
  for (int seed = 0; seed < 600 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    Random random(seed);
    const auto reach = [&] {
      return random.among({0, random.between(0, 900), Band::kUnbounded, Band::kUnbounded});
    };
    const auto lengths = [&] {
      return Lengths{random.among({1, random.between(0, 9), random.between(0, 250)}),
                     random.among({random.between(0, 300), random.between(0, 40000)})};
    };
    Case tested(random.between(1, 3), random.among({1, 2, 3, 4, 7, 8, 12, 71}), {reach(), reach()});
    if (random.one_in(3)) {
      tested.make_dense(random.between(1, 3), lengths());
    } else {
      std::vector<Lengths> sequences(random.among({1, random.between(1, 8)}));
      std::ranges::generate(sequences, lengths);
      tested.make_paged(sequences, random.among({0, 0, 70}));
      tested.problem.splitting = {random.among({0, 0, 1, 5}), random.one_in(4)};
    }
    expect_exact_cover(tested, {random.among({1, 7, 132}), random.among({64, 128, 192}), 64,
                                random.among({64, 96, 128}), 4});
  }
}

TEST(Schedule, CoversEveryRowOnceWhateverTheOffsetsHold) {
  for (int seed = 0; seed < 500 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    Random random(seed);
    Case tested(1, 2, {});
    tested.make_paged({{40, 900}, {1, 5000}, {90, 90}, {3, 7}, {1, 1}}, 5);
    for (int& offset : tested.offsets) {
      if (random.one_in(4)) offset = random.among({random.between(-3, 150), INT32_MAX, INT32_MIN});
    }
    expect_exact_cover(tested, kHopper);
  }
}

TEST(Schedule, GivesASoleSequenceWhatThePlannerWould) {
  for (int seed = 0; seed < 500 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    Random random(seed);
    Case tested(1, 2, {});
    tested.make_paged({{random.between(1, 90), random.between(0, 5000)}}, random.among({0, 5}));
    Batch& batch = tested.problem.batch;
    for (int& offset : tested.offsets) {
      if (random.one_in(3)) offset = random.among({random.between(-3, 99), INT32_MAX, INT32_MIN});
    }
    if (random.one_in(4)) batch.queries.max_length = random.between(0, 90);
    if (random.one_in(4)) batch.key_lengths.element<int>(0) = random.among({-1, 5001});
    expect_exact_cover(tested, kHopper);
    ASSERT_EQ(tested.schedule.planning, Planning::kEachWorker);

    const OffsetFaults faults{looks_wrong(batch, 0) || looks_wrong(batch, 1) ? 1 : 0, 0};
    for (const Work& work : tested.list_work(kHopper)) {
      const bool is_padding = work.sequence.kind == Sequence::Kind::kPadding;
      const Sequence expected = sequence_of(batch, is_padding ? 1 : 0, faults);
      const auto parts = [](const Sequence& sequence) {
        return std::tuple(sequence.kind, sequence.queries.begin, sequence.queries.end,
                          sequence.keys.begin, sequence.keys.end);
      };
      ASSERT_EQ(parts(work.sequence), parts(expected));
    }
  }
}

int64_t count_tiles(Case& tested) {
  tested.problem.splitting.forced = tested.problem.pages ? 1 : 0;
  return std::ssize(tested.list_work(kHopper));
}

TEST(Schedule, PacksAFewQueriesOfAnOddGroupTogether) {
  for (const auto& [group, queries, tiles] :
       {std::tuple{71, 2, 2}, {71, 8, 8}, {71, 128, 71}, {7, 20, 2}, {7, 128, 7}, {8, 20, 2}}) {
    Case tested(1, group, {});
    tested.make_paged({{queries, 500}, {queries, 900}}, 0);
    EXPECT_EQ(count_tiles(tested), 2 * tiles) << queries << " x " << group;
  }
}

TEST(Schedule, LetsADenseTileOverhangItsGroupOnlyForFarFewerTiles) {
  for (const auto& [group, queries, tiles] :
       {std::tuple{71, 64, 36}, {71, 128, 71}, {7, 144, 9}, {7, 4000, 224}, {1, 70, 1}}) {
    Case tested(1, group, {});
    tested.make_dense(1, {queries, queries});
    EXPECT_EQ(count_tiles(tested), tiles) << queries << " x " << group;
  }
}

TEST(Schedule, TakesUnevenTilesLongestFirstUnlessHeadsAreKeptTogether) {
  const auto list_ends = [](bool keeps_heads_together) {
    KernelShape kernel_shape = kHopper;
    kernel_shape.keeps_heads_together = keeps_heads_together;
    Case tested(2, 1, {Band::kUnbounded, 0});
    tested.make_dense(1, {200, 200});
    std::vector<int> ends;
    for (const Work& work : tested.list_work(kernel_shape)) ends.push_back(work.queries.end);
    return ends;
  };
  EXPECT_EQ(list_ends(false), (std::vector{200, 200, 128, 128}));
  EXPECT_EQ(list_ends(true), (std::vector{200, 128, 200, 128}));
}

TEST(Schedule, HasACounterExactlyIfTheTilesFillMoreThanOneRound) {
  for (const int heads : {kHopper.workers, kHopper.workers + 1}) {
    Case tested(heads, 1, {});
    tested.make_dense(1, {kHopper.tile_rows, kHopper.tile_rows});
    EXPECT_EQ(std::ssize(tested.list_work(kHopper)), heads);
    EXPECT_EQ(tested.schedule.plan != nullptr, heads > kHopper.workers);
  }
}

TEST(Schedule, ABriefDenseCallNeedsNoCounter) {
  KernelShape kernel_shape = kHopper;
  kernel_shape.may_schedule_statically = true;
  // A tile of one block counts as two.
  const int most_tiles = kHopper.workers * static_cast<int>(kBriefBlocks) / 2;
  for (const auto& [tiles, blocks, has_counter] :
       {std::tuple{most_tiles, 1, false}, {most_tiles + 1, 1, true}, {most_tiles, 2, true}}) {
    Case tested(1, 1, {});
    tested.make_dense(tiles, {kHopper.tile_rows, blocks * kHopper.block_keys});
    EXPECT_EQ(std::ssize(tested.list_work(kernel_shape)), tiles);
    EXPECT_EQ(tested.schedule.plan != nullptr, has_counter) << tiles << " x " << blocks;
  }
}

TEST(Schedule, DealsEachWorkIndexOnceWithoutACounter) {
  constexpr int kRounds = 6;
  for (const int workers : {1, 2, 7, kHopper.workers}) {
    std::vector<int> dealt;
    std::set<int> totals;
    for (int worker = 0; worker < workers; ++worker) {
      StaticWorkIndices indices;
      int work_index = worker;
      for (int round = 0; round < kRounds; ++round) {
        // So a worker may stop at its first index that is past the last.
        ASSERT_EQ(work_index / workers, round);
        dealt.push_back(work_index);
        work_index = indices.after(work_index, workers);
      }
      totals.insert(std::accumulate(dealt.end() - kRounds, dealt.end(), 0));
    }
    EXPECT_EQ(std::set(dealt.begin(), dealt.end()).size(), dealt.size());
    EXPECT_EQ(totals.size(), 1U) << "Each worker has as many early indices as late ones";
  }
}

TEST(Schedule, InterleavesEachQueueInOrder) {
  for (int prefills = 0; prefills < 40; ++prefills) {
    for (int decodes = 0; decodes < 40; ++decodes) {
      int fetched[kQueues] = {};
      for (int work_index = 0; work_index < prefills + decodes; ++work_index) {
        const QueuePlace place = interleave(work_index, prefills, decodes);
        ASSERT_EQ(place.work_index, fetched[place.queue]++);
      }
      ASSERT_EQ(fetched[kPrefills], prefills);
    }
  }
}

// The time until the last CTA is done, over the time with perfect balance.
double imbalance(const std::vector<Lengths>& sequences) {
  Case tested(8, 4, {Band::kUnbounded, 0});
  tested.make_paged(sequences, 0);
  std::vector<int> busy(kHopper.workers);
  for (const Work& work : tested.list_work(kHopper))
    *std::ranges::min_element(busy) += work.blocks.count;
  return 1.0 * std::ranges::max(busy) * kHopper.workers /
         std::accumulate(busy.begin(), busy.end(), 0);
}

TEST(Schedule, KeepsEveryCtaBusy) {
  std::vector<Lengths> ragged(100, {1, 200});
  ragged.insert(ragged.end(), 2, {1, 50000});
  std::vector<Lengths> mixed(96, {1, 4096});
  mixed.push_back({2048, 8192});
  EXPECT_LT(imbalance({{1, 131072}}), 1.1);
  EXPECT_LT(imbalance(std::vector<Lengths>(17, {1, 32768})), 1.15);
  EXPECT_LT(imbalance(ragged), 1.15);
  EXPECT_LT(imbalance(mixed), 1.15);
  EXPECT_LT(imbalance({{8192, 8192}}), 1.05);
  EXPECT_LT(imbalance({{64, 100000}}), 1.1);
}

// Of one sequence with one KV head.
int count_splits_of(int group, Lengths lengths) {
  Case tested(1, group, {});
  tested.make_paged({lengths}, 0);
  tested.list_work(kHopper);
  return tested.list_split_queries().at(0).splits;
}

TEST(Schedule, SplitsNoFurtherThanThePartialRowsAreWorth) {
  constexpr int kKeys = kHopper.block_keys;
  EXPECT_EQ(count_splits_of(8, {1, 40 * kKeys}), 40);
  EXPECT_EQ(count_splits_of(64, {1, 40 * kKeys}), 20);
  EXPECT_EQ(count_splits_of(64, {1, 12 * kKeys}), 12);
  // Four tiles leave room for 33 splits each.
  EXPECT_EQ(count_splits_of(1, {4 * kHopper.tile_rows, 100 * kKeys}), 25);
  EXPECT_EQ(count_splits_of(1, {4 * kHopper.tile_rows, 130 * kKeys}), 30);
}

TEST(Schedule, OnlyOneRoundOrABriefCallOwnsItsFirstTiles) {
  for (const auto& [sequences, keys, are_owned] :
       {std::tuple{64, 4096, false}, {64, 256, true}, {2, 65536, true}}) {
    Case tested(8, 4, {});
    tested.make_paged(std::vector<Lengths>(sequences, {1, keys}), 0);
    tested.list_work(kHopper);
    EXPECT_EQ(tested.schedule.plan->workers_own_first_tiles, are_owned) << keys;
    EXPECT_EQ(tested.schedule.plan->work_counter, are_owned ? tested.schedule.workers : 0) << keys;
  }
}

}  // namespace
}  // namespace softfuse
