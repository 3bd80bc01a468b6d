// Fills in a schedule's plan from the real lengths. On a GPU one block does this, so a captured
// graph stays balanced when they change.
#pragma once

#include <cstdint>

#include "attention/schedule.h"
#include "attention/split_rule.h"
#include "math/portable.h"

namespace softfuse {

// Sequences go longest piece first, to within a factor of two. Their order inside a class is left
// to chance, which changes no result.
inline constexpr int kLengthClasses = 32;

// What a team's threads share.
struct PlannerState {
  int trusted_offsets;
  int split_rows;
  int split_queries;
  int class_slots[kQueues][kLengthClasses];
  int queue_slots[kQueues];
};

// A team is one thread or many. It provides:
//   for_each(count, body)        body(index) for each index, then a barrier
//   gather_load(count, body)     the same with body(index, load), and returns the total to all
//   add(total, value), lower(least, value)    atomic; the first returns the old total
//   start_offsets(counts, sums)  turns the counts of each queue into offsets, then a barrier
template <class Team>
SOFTFUSE_INLINE void make_plan(Team& team, PlannerState& state, const Schedule& schedule,
                               const AttentionProblem& problem) {
  const Batch& batch = problem.batch;
  const Band band = problem.rule.band;
  // A packed batch has one more, for the rows past its last sequence.
  const int sequences = batch.size() + (batch.is_packed() ? 1 : 0);

  team.for_each(kQueues * kLengthClasses, [&](int i) {
    state.class_slots[i / kLengthClasses][i % kLengthClasses] = 0;
    if (i > 0) return;
    state.trusted_offsets = sequences;
    state.split_rows = state.split_queries = 0;
  });
  team.for_each(batch.is_packed() ? sequences : 0, [&](int index) {
    if (batch.queries.is_suspect(index)) team.lower(state.trusted_offsets, index);
    if (schedule.has_bad_page != nullptr) schedule.has_bad_page[index] = 0;
  });
  const Load load = team.gather_load(sequences, [&](int index, Load& sum) {
    sum.add(Demand(batch.sequence(index, state.trusted_offsets), schedule, band));
  });

  const auto for_each_cut = [&](auto body) {
    team.for_each(sequences, [&](int index) {
      const Sequence sequence = batch.sequence(index, state.trusted_offsets);
      const Demand demand(sequence, schedule, band);
      const int pieces = count_pieces(demand, load, schedule, problem.splitting);
      const int length_class = leading_zeros(demand.blocks / pieces);
      const int first_slot =
          team.add(state.class_slots[demand.queue][length_class], demand.tiles * pieces);
      body(sequence, demand, pieces, first_slot);
    });
  };
  for_each_cut([](const Sequence&, const Demand&, int, int) {});
  team.start_offsets(state.class_slots, state.queue_slots);

  for_each_cut([&](const Sequence& sequence, const Demand& demand, int pieces, int first_slot) {
    int first_row = 0;
    if (pieces > 1) {
      const int query_rows = pieces * problem.heads;
      first_row = team.add(state.split_rows, demand.queries * query_rows);
      SplitQuery* entries = schedule.split_queries + team.add(state.split_queries, demand.queries);
      for (int query = 0; query < demand.queries; ++query) {
        entries[query] = {sequence.index, sequence.queries.begin + query,
                          first_row + query * query_rows, pieces};
      }
    }
    Slot* slots = schedule.slots + (demand.queue == kDecodes ? state.queue_slots[kPrefills] : 0);
    for (int piece = 0; piece < pieces; ++piece, first_slot += demand.tiles) {
      for (int tile = 0; tile < demand.tiles; ++tile) {
        slots[first_slot + tile] = {sequence, first_slot, piece, pieces, first_row};
      }
    }
  });

  team.for_each(1, [&](int) {
    *schedule.plan = {.tickets = {state.queue_slots[kPrefills] * schedule.tilings[kPrefills].strips,
                                  state.queue_slots[kDecodes] * schedule.tilings[kDecodes].strips},
                      .first_decode_slot = state.queue_slots[kPrefills],
                      .split_queries = state.split_queries,
                      .has_bad_pages = 0,
                      .next_ticket = schedule.workers};
  });
}

struct SerialTeam {
  template <class Body>
  static void for_each(int count, Body body) {
    for (int index = 0; index < count; ++index) body(index);
  }
  template <class Body>
  static Load gather_load(int count, Body body) {
    Load load;
    for_each(count, [&](int index) { body(index, load); });
    return load;
  }
  static int add(int& total, int value) { return (total += value) - value; }
  static void lower(int& least, int value) { least = lesser(least, value); }
  static void start_offsets(int (&counts)[kQueues][kLengthClasses], int (&sums)[kQueues]) {
    for (int queue = 0; queue < kQueues; ++queue) {
      sums[queue] = 0;
      for (int& count : counts[queue]) count = add(sums[queue], count);
    }
  }
};

}  // namespace softfuse
