// The loss's sort, by merging. rocPRIM's would need HIP's own meaning of a warp.
#include <bit>

#include "arch/cuda/team.cuh"
#include "arch/cuda/vocab/back_end.h"

namespace softfuse::vocab {
namespace {

// For each item. Its new place is its rank in its own sorted run, plus that in the run beside it.
struct MergeRuns {
  SOFTFUSE_INLINE void run(int64_t index) const {
    const int item = from[index];
    const int64_t own_run = index / run_items;
    const int64_t other_begin = min<int64_t>((own_run ^ 1) * run_items, count);
    int64_t low = other_begin;
    for (int64_t high = min<int64_t>(low + run_items, count); low < high;) {
      const int64_t middle = (low + high) / 2;
      const float other = keys[from[middle]];
      const bool is_before = other > keys[item] || (other == keys[item] && middle < index);
      (is_before ? low : high) = is_before ? middle + 1 : middle;
    }
    to[index - own_run % 2 * run_items + low - other_begin] = item;
  }

  const float* keys;
  const int* from;
  int* to;
  int count;
  int64_t run_items;
};

}  // namespace

size_t run_sort(Sorting sorting, void* stream) {
  if (sorting.scratch == nullptr) return sizeof(int) * max(sorting.count, 1);
  const int passes = std::bit_width(static_cast<unsigned>(max(sorting.count, 2) - 1));
  const int* from = sorting.items;
  for (int pass = 0; pass < passes; ++pass) {
    int* const to =
        (passes - pass) % 2 == 1 ? sorting.order : reinterpret_cast<int*>(sorting.scratch);
    cuda::launch_aux_kernel(MergeRuns{sorting.keys, from, to, sorting.count, int64_t{1} << pass},
                            sorting.count, stream);
    from = to;
  }
  return sorting.scratch_bytes;
}

}  // namespace softfuse::vocab
