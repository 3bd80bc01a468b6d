// Numbers a call's work, longest first. Workers, which are persistent CTAs, clusters or CPU
// threads, fetch the numbers from a counter.
//
// A dense batch with enough tiles needs nothing but arithmetic. Any other is planned from its real
// lengths by planner.h, into two queues: decodes, which are bound by memory, and prefills, which
// are bound by arithmetic. Work indices alternate between them, so that both run at once. A short
// paged call of one sequence is planned by each worker for itself, in find_work.h.
#pragma once

#include "ops/attention/mask/key_list.h"
#include "ops/attention/partials.h"
#include "ops/attention/schedule/work.h"

namespace softfuse {

// A decode is a sequence with so few queries that its tiles take their whole GQA group.
enum Queue : uint8_t { kPrefills, kDecodes, kQueues };

// One tile along a sequence, for one KV split. An entry stands for a work index in each head group,
// so a work index leads to its sequence without a search.
struct alignas(16) PlanEntry {
  Sequence sequence;
  int first_entry;  // Of the sequence, within its queue
  int tiles;
  int splits;
  int first_partial_row;
  int padding[2] = {};  // Or nvcc would copy the rest a byte at a time
};

// A brief call has at most this many blocks of keys for each worker.
inline constexpr int64_t kBriefBlocks = 16;

struct alignas(16) Plan {
  SOFTFUSE_INLINE int total_work() const { return work_count[kPrefills] + work_count[kDecodes]; }

  int work_count[kQueues] = {};
  int first_decode_entry = 0;
  int split_queries = 0;
  int work_counter = 0;  // This alone changes while the work is done.
  bool workers_own_first_tiles = false;
};

struct QueuePlace {
  Queue queue;
  int work_index;
};

// Spreads the prefills evenly among the decodes, but for the last of those: being short, they even
// out the finish.
SOFTFUSE_INLINE QueuePlace interleave(int work_index, int prefills, int decodes) {
  if (decodes == 0) return {kPrefills, work_index};
  const int mixed = prefills + (decodes - decodes / 8);
  if (prefills == 0 || work_index >= mixed) return {kDecodes, work_index - prefills};
  const int64_t scaled = int64_t{work_index} * prefills;
  const auto prefills_before = static_cast<int>(scaled / mixed);
  if (scaled + prefills >= int64_t{prefills_before + 1} * mixed)
    return {kPrefills, prefills_before};
  return {kDecodes, work_index - prefills_before};
}

// A worker's work indices where there is no counter. Every other round is dealt backwards, which
// evens out tiles that get ever shorter.
class StaticWorkIndices {
 public:
  SOFTFUSE_INLINE int after(int work_index, int workers) {
    sum_of_two_ += 2 * workers;
    return sum_of_two_ - work_index;
  }

 private:
  int sum_of_two_ = -1;
};

// What a work index stands for.
struct WorkRef {
  PlanEntry entry;
  QueuePlace place;
};

// On a GPU, an auxiliary kernel lists the first segment of every tile, since a short tile could not
// wait for that. A longer tile's worker lists each later segment while the one before it runs.
struct KeyLists {
  SOFTFUSE_INLINE explicit operator bool() const { return block_parts > 0; }

  SOFTFUSE_INLINE ListedBlock* first_of(const Work& work) const {
    return firsts + int64_t{work.list_index} * shape.capacity;
  }
  // A worker has one for each tile that it may hold at once.
  SOFTFUSE_INLINE ListedBlock* later_of(int tile_in_hand) const {
    return laters + int64_t{tile_in_hand} * shape.capacity;
  }

  KeyListShape shape{};
  int block_parts = 0;
  ListHeader* headers = nullptr;
  ListedBlock* firsts = nullptr;
  ListedBlock* laters = nullptr;
};

// Who works out the plan entries.
enum class Planning : uint8_t { kNone, kPlanner, kEachWorker };

struct Schedule {
  SOFTFUSE_INLINE bool is_planned() const { return planning != Planning::kNone; }

  // False if the work index is past the last. Not for `Planning::kEachWorker`.
  SOFTFUSE_INLINE bool look_up(const AttentionProblem& problem, int work_index,
                               WorkRef& ref) const {
    if (!is_planned()) {
      ref = {{problem.batch.dense_sequence(0), 0, 0, 1, 0}, {kPrefills, work_index}};
      return work_index < work_limit;
    }
    const int prefills = plan->work_count[kPrefills];
    const int decodes = plan->work_count[kDecodes];
    const int first_decode_entry = plan->first_decode_entry;
    if (work_index >= prefills + decodes) return false;
    ref.place = interleave(work_index, prefills, decodes);
    ref.entry =
        entries[entry_index(ref.place) + (ref.place.queue == kDecodes ? first_decode_entry : 0)];
    return true;
  }

  // It writes in place, since a kernel's scheduler has too few registers to hold a Work.
  template <bool kLists>
  SOFTFUSE_INLINE void fill_work(const AttentionProblem& problem, const WorkRef& ref,
                                 int keys_per_block, Work& work) const {
    auto [entry, place] = ref;
    int split = 0;
    if (entry.splits > 1) {
      const int index = entry_index(place) - entry.first_entry;
      split = entry.tiles == 1 ? index : index / entry.tiles;
      entry.first_entry += split * entry.tiles;
    }

    const Tiling& tiling = tilings[place.queue];
    const Band band = problem.mask.band;
    TilePlace tile{place.work_index - entry.first_entry * tiling.head_groups.value(), 0};
    if (place.queue == kPrefills || entry.tiles > 1) {
      // Dense sequences are all alike, so their head groups are ordered together.
      const int head_groups =
          tiling.head_groups.value() * (is_planned() ? 1 : problem.batch.size());
      tile = TileOrder(entry.sequence, ordering_band, tiling.tiles_along(entry.sequence),
                       head_groups, ordering_workers)[tile.head_group];
      if (!is_planned()) {
        entry.sequence.index = tiling.head_groups.quotient(tile.head_group);
        tile.head_group = tiling.head_groups.remainder(tile.head_group);
      }
    }

    tiling.place_rows(work, entry.sequence, tile);
    if constexpr (kLists) {
      const int first = is_planned() ? entry.first_entry
                                     : entry.sequence.index * tiling.tiles_along(entry.sequence);
      // The queues fill the lists from opposite ends.
      const int index =
          place.queue == kPrefills ? first + tile.tile : entry_limit - 1 - first - tile.tile;
      work.list_index =
          problem.mask.varies_with_head ? index * problem.heads + work.first_head : index;
    }
    // Partial rows lie as [query, split, head].
    work.is_partial = entry.splits > 1;
    if (work.is_partial) {
      const int run = work.queries.begin * entry.splits + split;
      work.partial = {entry.first_partial_row + run * problem.heads + work.first_head,
                      entry.splits * problem.heads};
    }
    Range keys = band.kept_by_any(entry.sequence, work.queries);
    keys.begin &= -key_alignment;
    work.blocks.take(band, work.sequence, work.queries, keys, split, entry.splits, keys_per_block);
  }

  // Within its queue.
  SOFTFUSE_INLINE int entry_index(QueuePlace place) const {
    return tilings[place.queue].head_groups.quotient(place.work_index);
  }

  Tiling tilings[kQueues];
  int most_decode_queries = 0;
  Divisor block_keys;
  int key_alignment = 1;
  Band ordering_band;        // Tiles are ordered as if this were the mask.
  int ordering_workers = 0;  // And as if there were this many workers
  int workers = 0;
  int work_limit = 0;  // Exact without plan entries
  Planning planning = Planning::kNone;
  int split_row_limit = 0;  // 0 if keys are never split

  int entry_limit = 0;
  KeyLists lists;

  // In the workspace.
  Plan* plan = nullptr;  // Only if work indices come from its counter
  PlanEntry* entries = nullptr;
  SplitQuery* split_queries = nullptr;
  Partials partials;
};

}  // namespace softfuse
