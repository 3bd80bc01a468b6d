// Fills in a schedule's plan from the real lengths. On a GPU one CTA does this, so a captured graph
// stays balanced when they change.
#pragma once

#include "ops/attention/offset_faults.h"
#include "ops/attention/schedule/split_rule.h"

namespace softfuse {

// Sequences go longest KV split first, to within a factor of two. Their order inside a class is
// left to chance, which changes no result.
inline constexpr int kLengthClasses = 32;

// What the planning threads share.
struct PlannerState {
  OffsetFaults faults;
  int split_rows;
  int split_queries;
  int class_entries[kQueues][kLengthClasses];
  int queue_entries[kQueues];
};

// `Threads` stands for one thread or many, each with a planner of its own. It provides:
//   size()
//   for_each(count, body)        body(index) for each index, then a barrier
//   sum(load)                    over the threads
//   add(total, value)            atomic; returns the old total
//   raise(most, value)           atomic
//   start_offsets(counts, sums)  turns the counts of each queue into offsets, then a barrier
template <class Threads>
class Planner {
 public:
  SOFTFUSE_INLINE Planner(PlannerState& state, const Schedule& schedule,
                          const AttentionProblem& problem)
      : state_(state), schedule_(schedule), problem_(problem) {}

  // Everything waits for the plan. So a thread with only one sequence computes nothing twice.
  SOFTFUSE_INLINE bool keeps_its_sequence() const { return sequences_ <= Threads::size(); }

  // Decides everything, and writes only to the state. `batch` is the problem's, or a copy.
  SOFTFUSE_INLINE void count(const Batch& batch) {
    Threads::for_each(kQueues * kLengthClasses, [&](int i) {
      state_.class_entries[i / kLengthClasses][i % kLengthClasses] = 0;
      if (i != 0) return;
      state_.faults = {};
      state_.split_rows = state_.split_queries = 0;
    });
    Threads::for_each(batch.is_packed() ? sequences_ : 0, [&](int index) {
      if (looks_wrong(batch, index)) Threads::raise(state_.faults.has_suspects, 1);
    });
    if (state_.faults.has_suspects != 0) [[unlikely]] {
      Threads::for_each(sequences_, [&](int index) {
        Threads::raise(state_.faults.lost_offsets, count_lost_after(batch, index));
      });
    }
    load_ = {};
    Threads::for_each(sequences_, [&](int index) {
      measure(batch, index);
      load_.add(demand_);
    });
    load_ = Threads::sum(load_);
    Threads::for_each(sequences_, [&](int index) {
      if (!keeps_its_sequence()) measure(batch, index);
      split();
      Threads::add(*class_entries_, demand_.tiles * splits_);
    });
    Threads::start_offsets(state_.class_entries, state_.queue_entries);
  }

  SOFTFUSE_INLINE void write() {
    Threads::for_each(sequences_, [&](int index) {
      if (!keeps_its_sequence()) {
        measure(problem_.batch, index);
        split();
      }
      write_entries();
    });
    Threads::for_each(1, [&](int) {
      Plan plan{.first_decode_entry = state_.queue_entries[kPrefills],
                .split_queries = state_.split_queries};
      for (const Queue queue : {kPrefills, kDecodes})
        plan.work_count[queue] =
            state_.queue_entries[queue] * schedule_.tilings[queue].head_groups.value();
      // Owned tiles spread one round evenly over the SMs. And a brief call would feel the first
      // atomic, for which all workers wait at once, while it loses little if one starts late.
      const int workers = schedule_.workers;
      plan.workers_own_first_tiles =
          plan.total_work() <= workers ||
          load_.prefill_blocks + load_.decode_blocks <= kBriefBlocks * workers;
      plan.work_counter = plan.workers_own_first_tiles ? workers : 0;
      *schedule_.plan = plan;
    });
  }

 private:
  SOFTFUSE_INLINE void measure(const Batch& batch, int index) {
    sequence_ = sequence_of(batch, index, state_.faults);
    demand_ = Demand(sequence_, schedule_, problem_.mask.band);
  }

  SOFTFUSE_INLINE void split() {
    splits_ = count_splits(demand_, load_, schedule_, problem_.splitting);
    class_entries_ = &state_.class_entries[demand_.queue][leading_zeros(demand_.blocks / splits_)];
  }

  SOFTFUSE_INLINE void write_entries() {
    const int entry_count = demand_.tiles * splits_;
    const PlanEntry entry{sequence_, Threads::add(*class_entries_, entry_count), demand_.tiles,
                          splits_, splits_ > 1 ? write_split_queries() : 0};
    const int queue_start = demand_.queue == kDecodes ? state_.queue_entries[kPrefills] : 0;
    for (int i = 0; i < entry_count; ++i)
      schedule_.entries[queue_start + entry.first_entry + i] = entry;
  }

  // Returns the sequence's first partial row.
  SOFTFUSE_INLINE int write_split_queries() {
    const int query_rows = splits_ * problem_.heads;
    const int first_row = Threads::add(state_.split_rows, demand_.queries * query_rows);
    SplitQuery* entries =
        schedule_.split_queries + Threads::add(state_.split_queries, demand_.queries);
    for (int query = 0; query < demand_.queries; ++query) {
      entries[query] = {sequence_.index, sequence_.queries.begin + query,
                        first_row + query * query_rows, splits_};
    }
    return first_row;
  }

  PlannerState& state_;
  const Schedule& schedule_;
  const AttentionProblem& problem_;
  // A packed batch has one more, for the rows past its last sequence.
  int sequences_ = problem_.batch.size() + (problem_.batch.is_packed() ? 1 : 0);
  Load load_;

  // The sequence in hand.
  Sequence sequence_;
  Demand demand_;
  int splits_ = 1;
  int* class_entries_ = nullptr;
};

// On the host.
struct OneThread {
  static void for_each(int count, auto body) {
    for (int index = 0; index < count; ++index) body(index);
  }
  static int size() { return 1; }
  static Load sum(Load load) { return load; }
  static int add(int& total, int value) { return (total += value) - value; }
  static void raise(int& most, int value) { most = max(most, value); }
  static void start_offsets(int (&counts)[kQueues][kLengthClasses], int (&sums)[kQueues]) {
    for (int queue = 0; queue < kQueues; ++queue) {
      sums[queue] = 0;
      for (int& count : counts[queue]) count = add(sums[queue], count);
    }
  }
};

template <class Threads = OneThread>
PlannerState plan_on_host(const Schedule& schedule, const AttentionProblem& problem) {
  PlannerState state{};
  Planner<Threads> planner(state, schedule, problem);
  planner.count(problem.batch);
  planner.write();
  return state;
}

}  // namespace softfuse
