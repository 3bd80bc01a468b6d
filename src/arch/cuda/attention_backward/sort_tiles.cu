// The auxiliary kernels that put the tiles of keys in order. tile_lists.h says why.

#include "arch/cuda/attention_backward/tile_lists.h"
#include "arch/cuda/team.cuh"

namespace softfuse::backward {

struct Sorting : CommonParams {
  Schedule schedule;
  TileLists lists;
};

// For each work index.
struct CountSteps : Sorting {
  SOFTFUSE_INLINE void run(auto team, int64_t item) const {
    const auto index = static_cast<int>(item);
    if (index >= schedule.count_work(*this)) return;
    int steps = 0;
    if (Work work; schedule.find_work(*this, index, work)) {
      steps = QueryLister<decltype(team)>(*this, work, schedule.tiles.rows.value()).list(nullptr) *
              (problem.mask.varies_with_head ? 1 : work.heads);
    }
    if (team.lane() != 0) return;
    lists.steps[index] = steps;
    add_atomically<unsigned long long>(lists.load->steps, steps);
    add_atomically(lists.load->class_tiles[TileLoad::class_of(steps)], 1);
  }
};

// For each class of lengths. Within one the tiles keep their order, in which neighbours share their
// blocks in L2. So do all that are far from the end.
struct PlaceTiles : Sorting {
  SOFTFUSE_INLINE void run(auto team, int64_t item) const {
    const auto own = static_cast<int>(item);
    const int count = schedule.count_work(*this);
    const int first_sorted = count - count_sorted(team, count);
    for (int index = own * team.kLanes + team.lane(); index < first_sorted;
         index += TileLoad::kClasses * team.kLanes) {
      place(index, index);
    }
    if (lists.load->class_tiles[own] == 0) return;
    int before = 0;
    for_each_in(team, {first_sorted, count},
                [&](int index) { before += TileLoad::class_of(lists.steps[index]) > own ? 1 : 0; });
    before = first_sorted + sum_over(team, before);
    for (int first = first_sorted; first < count; first += team.kLanes) {
      const int index = first + team.lane();
      const bool is_own = index < count && TileLoad::class_of(lists.steps[index]) == own;
      const int rank = team.rank(is_own);
      if (is_own) place(index, before + rank);
      before += team.count(is_own);
    }
  }

  // One worker's part of all the steps.
  SOFTFUSE_INLINE int share() const {
    return static_cast<int>(min<uint64_t>(lists.load->steps / lists.workers + 1, INT32_MAX - 1));
  }

  // A part has at least this many steps, which bounds their number.
  SOFTFUSE_INLINE int part_steps() const {
    return max(share() / TileLists::kMaxPartsPerWorker + 1, TileLists::kLeastPartSteps);
  }

  SOFTFUSE_INLINE bool is_shared(int steps) const {
    return lists.parts != nullptr && steps / 2 >= part_steps();
  }

  // Whole head groups, which take longer than the longest tile that stays whole.
  SOFTFUSE_INLINE int count_sorted(auto team, int count) const {
    int longest = 0;
    for_each_in(team, {0, TileLoad::kClasses}, [&](int of_class) {
      const int steps = TileLoad::least_steps(of_class);
      if (lists.load->class_tiles[of_class] > 0 && !is_shared(steps)) longest = steps;
    });
    const float wanted =
        1.5F * static_cast<float>(team.greatest(longest)) / static_cast<float>(share());
    const int tiles = max(count / (schedule.head_groups * chunk.size()), 1);
    return min(round_up(static_cast<int>(fminf(wanted, 1) * static_cast<float>(count)), tiles),
               count);
  }

  SOFTFUSE_INLINE void place(int index, int position) const {
    const int steps = lists.steps[index];
    lists.order[position] = is_shared(steps) ? -1 : index;
    if (is_shared(steps)) share_out(index, steps / part_steps());
  }

  SOFTFUSE_INLINE void share_out(int index, int parts) const {
    TilePart* const first = lists.parts + add_atomically(lists.load->parts, parts);
    for (int part = 0; part < parts; ++part) first[part] = {index, part, parts, {}};
  }
};

void sort_tiles(const CommonParams& params, const Schedule& schedule, const TileLists& lists,
                void* stream) {
  if (lists.load == nullptr) return;
  cuda::launch_aux_kernel(CountSteps{{params, schedule, lists}}, schedule.work_count, stream);
  cuda::launch_aux_kernel(PlaceTiles{{params, schedule, lists}}, TileLoad::kClasses, stream);
}

}  // namespace softfuse::backward
