// From a work index to its work, and to the queries that must be combined afterwards.
#pragma once

#include "ops/attention/schedule/split_rule.h"

namespace softfuse {

// The plan of a paged batch of one sequence. Deriving it takes less time than waiting for a
// planner's kernel, which is a sixth of a short call.
class SingleSequencePlan {
 public:
  // Its sequence is `Batch::sequence`'s, but the three loads wait together.
  SOFTFUSE_INLINE SingleSequencePlan(const Schedule& schedule, const AttentionProblem& problem)
      : schedule_(schedule), problem_(problem) {
    const Batch& batch = problem.batch;
    const int64_t begin = batch.queries[0];
    const int64_t end = batch.queries[1];
    const int64_t length = batch.key_length(0);
    // NOLINTBEGIN(readability-implicit-bool-conversion): a branch would part the loads.
    const bool has_end = batch.queries.in_range(end);
    const bool is_valid = (begin == 0) & has_end & (end <= batch.queries.max_length) &
                          (length >= 0) & (length <= batch.keys.longest());
    // NOLINTEND(readability-implicit-bool-conversion)
    sequence_ = {0,
                 {0, has_end ? static_cast<int>(end) : batch.queries.tokens},
                 {0, is_valid ? static_cast<int>(length) : 0},
                 is_valid ? Sequence::Kind::kValid : Sequence::Kind::kInvalid};
  }

  // The sequence's work indices come first, and then those of the padding.
  SOFTFUSE_INLINE bool look_up(int work_index, WorkRef& ref) const {
    Sequence sequence = sequence_;
    SOFTFUSE_DO_NOT_UNROLL
    while (true) {
      const Demand demand(sequence, schedule_, problem_.mask.band);
      ref = {{sequence, 0, demand.tiles, splits_for(demand), 0}, {demand.queue, work_index}};
      work_index -= demand.tiles * ref.entry.splits * demand.head_groups;
      if (work_index < 0) return true;
      if (sequence.queries.end == problem_.batch.queries.tokens) return false;
      sequence = {
          0, {sequence.queries.end, problem_.batch.queries.tokens}, {}, Sequence::Kind::kPadding};
    }
  }

  SOFTFUSE_INLINE int queries() const { return sequence_.queries.size(); }
  SOFTFUSE_INLINE int splits() const {
    return splits_for(Demand(sequence_, schedule_, problem_.mask.band));
  }

 private:
  SOFTFUSE_INLINE int splits_for(const Demand& demand) const {
    Load load;
    load.add(demand);
    return count_splits(demand, load, schedule_, problem_.splitting);
  }

  const Schedule& schedule_;
  const AttentionProblem& problem_;
  Sequence sequence_;
};

// False if the work index is past the last. A kernel passes its constant for the block size.
template <bool kMayBePaged = true, bool kLists = true>
SOFTFUSE_INLINE bool find_work(const Schedule& schedule, const AttentionProblem& problem,
                               int work_index, int keys_per_block, Work& work) {
  WorkRef ref{};
  const bool is_found = kMayBePaged && schedule.planning == Planning::kEachWorker
                            ? SingleSequencePlan(schedule, problem).look_up(work_index, ref)
                            : schedule.look_up(problem, work_index, ref);
  if (is_found) schedule.fill_work<kLists>(problem, ref, keys_per_block, work);
  return is_found;
}

// Only where keys may be split.
class SplitQueries {
 public:
  SOFTFUSE_INLINE SplitQueries(const Schedule& schedule, const AttentionProblem& problem)
      : heads_(problem.heads) {
    if (schedule.planning == Planning::kEachWorker) {
      const SingleSequencePlan plan(schedule, problem);
      splits_ = plan.splits();
      size_ = splits_ > 1 ? plan.queries() : 0;
    } else {
      listed_ = schedule.split_queries;
      size_ = schedule.plan->split_queries;
    }
  }

  SOFTFUSE_INLINE int size() const { return size_; }
  SOFTFUSE_INLINE SplitQuery operator[](int index) const {
    return listed_ != nullptr ? listed_[index]
                              : SplitQuery{0, index, index * splits_ * heads_, splits_};
  }

 private:
  const SplitQuery* listed_ = nullptr;
  int heads_;
  int splits_ = 0;
  int size_;
};

}  // namespace softfuse
