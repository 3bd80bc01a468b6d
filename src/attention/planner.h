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
  int untrusted_offsets;  // From the first that is suspect
  int split_rows;
  int split_queries;
  int class_slots[kQueues][kLengthClasses];
  int queue_slots[kQueues];
};

// A sequence, and how it is cut up.
struct Cut {
  Sequence sequence;
  Demand demand;
  int pieces = 1;
  int length_class = 0;
};

// Gives the cut its slots, and its partial rows if it is split.
template <class Team>
SOFTFUSE_INLINE void place_cut(Team& team, PlannerState& state, const Schedule& schedule, int heads,
                               const Cut& cut) {
  const auto& [sequence, demand, pieces, length_class] = cut;
  const int slot_count = demand.tiles * pieces;
  Slot slot{sequence, team.add(state.class_slots[demand.queue][length_class], slot_count), demand.tiles, pieces, 0};
  if (pieces > 1) {
    slot.first_partial_row = team.add(state.split_rows, demand.queries * pieces * heads);
    SplitQuery* entries = schedule.split_queries + team.add(state.split_queries, demand.queries);
    SOFTFUSE_DO_NOT_UNROLL
    for (int query = 0; query < demand.queries; ++query) {
      entries[query] = {sequence.index, sequence.queries.begin + query,
                        slot.first_partial_row + query * pieces * heads, pieces};
    }
  }
  Slot* slots = schedule.slots + slot.first_slot + (demand.queue == kDecodes ? state.queue_slots[kPrefills] : 0);
  SOFTFUSE_DO_NOT_UNROLL
  for (int i = 0; i < slot_count; ++i) slots[i] = slot;
}

// The state starts as zeros. A team is one thread or many, and provides:
//   size()
//   for_each(count, body)        body(index) for each index, then a barrier
//   sum(load)                    over the team
//   add(total, value)            atomic; returns the old total
//   raise(most, value)           atomic
//   start_offsets(counts, sums)  turns the counts of each queue into offsets, then a barrier
template <class Team>
SOFTFUSE_INLINE void make_plan(Team& team, PlannerState& state, const Schedule& schedule,
                               const AttentionProblem& problem) {
  const Batch& batch = problem.batch;
  // A packed batch has one more, for the rows past its last sequence.
  const int sequences = batch.size() + (batch.is_packed() ? 1 : 0);
  team.for_each(batch.is_packed() ? sequences : 0, [&](int index) {
    if (batch.queries.is_suspect(index)) team.raise(state.untrusted_offsets, sequences - index);
    if (schedule.has_bad_page != nullptr) schedule.has_bad_page[index] = 0;
  });

  // Everything waits for the plan. So a thread that has only one sequence computes nothing twice.
  const bool forgets = sequences > team.size();
  Cut cut;
  Load load;
  const auto measure = [&](int index) {
    cut.sequence = batch.sequence(index, sequences - state.untrusted_offsets);
    cut.demand = Demand(cut.sequence, schedule, problem.rule.band);
  };
  const auto split = [&] {
    cut.pieces = count_pieces(cut.demand, load, schedule, problem.splitting);
    cut.length_class = leading_zeros(cut.pieces == 1 ? cut.demand.blocks : cut.demand.blocks / cut.pieces);
  };

  team.for_each(sequences, [&](int index) {
    measure(index);
    load.add(cut.demand);
  });
  load = team.sum(load);
  team.for_each(sequences, [&](int index) {
    if (forgets) measure(index);
    split();
    team.add(state.class_slots[cut.demand.queue][cut.length_class], cut.demand.tiles * cut.pieces);
  });
  team.start_offsets(state.class_slots, state.queue_slots);
  team.for_each(sequences, [&](int index) {
    if (forgets) {
      measure(index);
      split();
    }
    place_cut(team, state, schedule, problem.heads, cut);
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
  static int size() { return 1; }
  static Load sum(Load load) { return load; }
  static int add(int& total, int value) { return (total += value) - value; }
  static void raise(int& most, int value) { most = greater(most, value); }
  static void start_offsets(int (&counts)[kQueues][kLengthClasses], int (&sums)[kQueues]) {
    for (int queue = 0; queue < kQueues; ++queue) {
      sums[queue] = 0;
      for (int& count : counts[queue]) count = add(sums[queue], count);
    }
  }
};

}  // namespace softfuse
