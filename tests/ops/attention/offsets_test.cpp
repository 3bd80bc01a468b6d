// What both passes make of bad offsets. The CPU refuses those, so this runs the GPU's logic alone.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <string>
#include <vector>

#include "helpers/random.h"
#include "ops/attention/backward/aux_kernels/sequences.h"

namespace softfuse::backward {
namespace {

Offsets offsets_of(std::vector<int>& values, int tokens) {
  return {{reinterpret_cast<std::byte*>(values.data()), {sizeof(int)}, DType::kInt32},
          static_cast<int>(values.size()) - 1,
          tokens};
}

std::vector<Sequence> list_sequences(std::vector<int> queries, std::vector<int> keys, int tokens) {
  Control control{};
  std::vector<Sequence> sequences(queries.size(), {-1, {-1, -1}, {-1, -1}});
  CommonParams params;
  params.problem.batch = {offsets_of(queries, tokens), offsets_of(keys, tokens), {}};
  params.control = &control;
  params.sequences = sequences.data();
  for (int i = 0; i < std::ssize(sequences); ++i) CheckOffsets{params}.run(i);
  for (int i = 0; i < std::ssize(sequences); ++i) ListSequences{params}.run(i);
  return sequences;
}

// A dot for each valid sequence, and an x for each other.
std::string spoiled(const std::vector<int>& queries, const std::vector<int>& keys) {
  std::string marks;
  for (const Sequence& sequence : list_sequences(queries, keys, 20)) {
    if (sequence.kind == Sequence::Kind::kPadding) continue;
    marks += sequence.kind == Sequence::Kind::kValid ? '.' : 'x';
  }
  return marks;
}

TEST(BadOffsets, SpoilOnlyTheSequencesThatTheyBound) {
  const std::vector sound{0, 5, 9, 12, 16, 20};
  const std::pair<std::vector<int>, std::string> cases[] = {
      {sound, "....."},
      {{1, 5, 9, 12, 16, 20}, "x...."},
      {{7, 5, 9, 12, 16, 20}, "x...."},
      {{0, 5, -1, 12, 16, 20}, ".xx.."},
      {{0, 5, 21, 12, 16, 20}, ".xx.."},
      {{0, 5, 9, 12, 16, -1}, "....x"},
      {{0, 5, 18, 12, 16, 20}, ".xx.."},
      {{0, 5, 9, 2, 16, 20}, "..xx."},
      {{0, 5, 9, 12, 16, 3}, "....x"},
      {{0, 5, 13, 12, 16, 20}, ".xxx."},  // Either of 13 and 12 may be the wrong one.
      {{0, 9, -1, 5, 16, 20}, ".xxxx"}};  // Two are wrong, and nothing tells which is the second.
  for (const auto& [offsets, expected] : cases) {
    SCOPED_TRACE(testing::PrintToString(offsets));
    EXPECT_EQ(spoiled(offsets, sound), expected);
    EXPECT_EQ(spoiled(sound, offsets), expected);
  }
}

TEST(BadOffsets, LeaveEveryTokenWithOneOwner) {
  constexpr int kTokens = 40;
  for (int seed = 0; seed < 20000 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    Random random(seed);
    const int size = random.between(0, 7);
    const auto draw = [&] {
      std::vector<int> offsets{0};
      for (int i = 0; i < size; ++i) offsets.push_back(offsets.back() + random.between(0, 5));
      for (int& offset : offsets) {
        if (random.one_in(5)) offset = random.between(-3, kTokens + 3);
      }
      return offsets;
    };
    const std::vector<int> queries = draw();
    const std::vector<int> keys = draw();
    Range ends;
    for (const Sequence& sequence : list_sequences(queries, keys, kTokens)) {
      ASSERT_EQ(sequence.queries.begin, ends.begin);
      ASSERT_EQ(sequence.keys.begin, ends.end);
      ASSERT_GE(std::min(sequence.queries.size(), sequence.keys.size()), 0);
      ends = {sequence.queries.end, sequence.keys.end};
      if (sequence.kind != Sequence::Kind::kValid) continue;
      const int i = sequence.index;
      ASSERT_THAT((std::vector{sequence.queries.begin, ends.begin, sequence.keys.begin, ends.end}),
                  testing::ElementsAre(queries[i], queries[i + 1], keys[i], keys[i + 1]));
    }
    ASSERT_EQ(ends.begin, kTokens);
    ASSERT_EQ(ends.end, kTokens);
  }
}

}  // namespace
}  // namespace softfuse::backward
