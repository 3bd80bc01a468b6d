// Lists the blocks of keys that a tile of queries visits. A list holds one segment at most, so the
// memory for lists does not grow with the square of the length.
//
// Blocks are cut from the runs of keys that some query keeps, wherever those start. So the keys
// between two runs are not read, and may hold anything.
#pragma once

#include "ops/attention/mask/iterator.h"

namespace softfuse {

// Fewer dropped keys than this do not end a run.
inline constexpr int kLeastGap = 16;

struct KeyListShape {
  // Of any tile of this many queries, over this many keys.
  int most_blocks(const Mask& mask, int queries, int keys) const {
    const int of_any_runs = keys / kLeastGap + 1 + (alignment > kLeastGap ? keys / block_keys : 0);
    if (mask.table_count > 0) return of_any_runs;
    return min(of_any_runs, keys / block_keys + 2 * max(queries * mask.spans.count, 1));
  }

  int block_keys;  // At least twice the least gap
  // A power of two, up to `block_keys`. A block lies within `block_keys` from one of its multiples.
  int alignment = 1;
  int capacity = INT32_MAX;
};

template <class Team>
class KeyLister {
 public:
  SOFTFUSE_INLINE KeyLister(const Mask& mask, const Sequence& sequence, int head, Range queries,
                            KeyListShape shape, ListedBlock* list)
      : mask_(mask),
        sequence_(sequence),
        head_(head),
        queries_(queries),
        shape_(shape),
        list_(list) {}

  // Returns how many blocks it has listed.
  SOFTFUSE_INLINE int list(Range keys) {
    while (keys.begin < keys.end && !is_done()) {
      const Range run = mask_.spans.count > 0 ? next_span_run(keys) : keys;
      if (run.is_empty()) break;
      add_table_runs(run);
      keys.begin = run.end;
    }
    cut_run();
    Team::sync();
    mark_partial_blocks();
    Team::sync();
    return count_;
  }

  // The first key that found no room in the list, or 0.
  SOFTFUSE_INLINE int rest() const { return rest_; }

 private:
  SOFTFUSE_INLINE bool is_done() const {
    return rest_ > 0 || run_.size() / shape_.block_keys > shape_.capacity - count_;
  }

  // Each pass over the spans finds how far those reach that touch the run, and where the first of
  // the others starts.
  SOFTFUSE_INLINE Range next_span_run(Range keys) const {
    Range run{keys.begin, keys.begin};
    while (true) {
      int reach = run.end;
      int next = keys.end;
      KeySpans::for_each_query(Team{}, queries_, [&](int query) {
        const Range visible = intersect(mask_.band.row(sequence_, query), {run.end, keys.end});
        SOFTFUSE_DO_NOT_UNROLL
        for (int index = 0; index < mask_.spans.count; ++index) {
          const Range span = intersect(mask_.spans.of(sequence_, query, index), visible);
          if (span.is_empty()) continue;
          next = min(next, span.begin);
          if (span.begin - run.end < kLeastGap) reach = max(reach, span.end);
        }
      });
      reach = Team::greatest(reach);
      next = Team::least(next);
      if (run.is_empty())
        run = {next, max(next, reach)};
      else if (reach > run.end)
        run.end = reach;
      else
        return run;
      if (run.end == keys.end) return run;
    }
  }

  // Each lane takes a column of the first table, and neighbours that touch are added as one.
  SOFTFUSE_INLINE void add_table_runs(Range keys) {
    const BlockTable& table = mask_.tables[0];
    const bool has_table = mask_.table_count > 0;
    const Range columns = has_table ? table.columns_under(keys) : Range{0, 1};
    SOFTFUSE_DO_NOT_UNROLL
    for (int done = 0; done < columns.size() && !is_done(); done += Team::kLanes) {
      const Range left{columns.begin + done, columns.end};
      if (left.size() > Team::kLanes && done % (kTurnsAtOnce * Team::kLanes) == 0 &&
          !has_blocks(left)) {
        done += min((kTurnsAtOnce - 1) * Team::kLanes, left.size() - Team::kLanes);
        continue;
      }
      Range own;
      if (Team::lane() < left.size()) {
        own = has_table ? intersect(table.keys_of(left.begin + Team::lane()), keys) : keys;
        own = mask_.under_tables(sequence_.index, head_, queries_, {own, false}).keys;
      }
      const int end_before =
          Team::from_lane(own.is_empty() ? -1 : own.end, max(Team::lane() - 1, 0));
      const uint64_t joined = Team::vote(!own.is_empty() && own.begin == end_before);
      for (uint64_t starts = Team::vote(!own.is_empty()) & ~joined; starts != 0;
           starts &= starts - 1) {
        const int first = lowest_bit(starts);
        const int last = first + lowest_bit(~(joined >> (first + 1)));
        add({Team::from_lane(own.begin, first), Team::from_lane(own.end, last)});
      }
    }
  }

  // Whether the next few turns find anything. Its loads wait together, and leave theirs in L1.
  SOFTFUSE_INLINE bool has_blocks(Range columns) const {
    const BlockTable& table = mask_.tables[0];
    const Range rows = table.rows_under(queries_);
    uint32_t any = 0;
    SOFTFUSE_DO_NOT_UNROLL
    for (int row = rows.begin; row < rows.end; ++row) {
      const std::byte* states = table.row_of(sequence_.index, head_, row);
      SOFTFUSE_UNROLL
      for (int turn = 0; turn < kTurnsAtOnce; ++turn) {
        any |= table.state(
            states, columns.begin + min(turn * Team::kLanes + Team::lane(), columns.size() - 1));
      }
    }
    return Team::vote(any != 0) != 0;
  }

  SOFTFUSE_INLINE void add(Range keys) {
    if (run_.is_empty() || keys.begin - run_.end >= kLeastGap) {
      cut_run();
      run_.begin = keys.begin;
    }
    run_.end = keys.end;
  }

  SOFTFUSE_INLINE void cut_run() {
    if (run_.is_empty()) return;
    const Range aligned{run_.begin & -shape_.alignment, run_.end};
    const int blocks = ceil_div(aligned.size(), shape_.block_keys);
    const int listed = min(blocks, shape_.capacity - count_);
    SOFTFUSE_DO_NOT_UNROLL
    for (int block = Team::lane(); block < listed; block += Team::kLanes) {
      list_[count_ + block].rows = intersect(block_of(aligned, block, shape_.block_keys), run_);
    }
    count_ += listed;
    if (listed < blocks && rest_ == 0)
      rest_ = max(run_.begin, aligned.begin + listed * shape_.block_keys);
  }

  SOFTFUSE_INLINE void mark_partial_blocks() const {
    SpanSummary summary;
    mask_.spans.summarize(Team{}, sequence_, queries_, summary);
    SOFTFUSE_DO_NOT_UNROLL
    for (int block = Team::lane(); block < count_; block += Team::kLanes) {
      const Range keys = list_[block].rows;
      Cover cover = mask_.under_ranges(sequence_, queries_, &summary, keys);
      if (cover.is_full) cover = mask_.under_tables(sequence_.index, head_, queries_, cover);
      const bool is_partial = !cover.is_full || keys.size() < shape_.block_keys;
      list_[block] = {keys, 0, {0, is_partial ? 1U : 0U, cover.is_full ? 1U : 0U}};
    }
  }

  static constexpr int kTurnsAtOnce = 8;

  const Mask& mask_;
  const Sequence& sequence_;
  int head_;
  Range queries_;
  KeyListShape shape_;
  ListedBlock* list_;
  Range run_;  // It may still grow.
  int count_ = 0;
  int rest_ = 0;
};

// Lists a tile's blocks among `keys`. There is at least one, and each has `parts` entries. Only the
// first lane gets `last_block`.
template <class Team>
SOFTFUSE_INLINE ListHeader list_key_blocks(KeyLister<Team> lister, ListedBlock* list, int parts,
                                           Range keys) {
  const int count = lister.list(keys);
  const int blocks = max(ceil_div(count, parts), 1);
  ListHeader header{{}, blocks, lister.rest()};
  if (Team::lane() == 0) {
    // Empty parts go first in their block, where they cost least.
    for (int end = count; end < blocks * parts; ++end) {
      if (end > 0) list[end] = list[end - 1];
      list[max(end - 1, 0)] = {{}, 0, {0, true, true}};
    }
    header.last_block = list[int64_t{blocks - 1} * parts].rows;
  }
  return header;
}

}  // namespace softfuse
