// The auxiliary kernel that lists the first segment of every tile.
#include "arch/cuda/attention/params.h"
#include "arch/cuda/team.cuh"
#include "ops/attention/schedule/find_work.h"

namespace softfuse::cuda {

// For each work index.
struct ListKeys : CommonParams {
  SOFTFUSE_INLINE void run(auto team, int64_t item) const {
    Work work;
    if (!find_work</*kMayBePaged=*/false>(schedule, problem, static_cast<int>(item),
                                          schedule.block_keys.value(), work))
      return;
    if (work.first_head > 0 && !problem.mask.varies_with_head) return;
    const KeyLists& lists = schedule.lists;
    ListedBlock* const list = lists.first_of(work);
    const KeyLister<decltype(team)> lister(problem.mask, work.sequence, work.first_head,
                                           work.queries, lists.shape, list);
    const ListHeader header = list_key_blocks(lister, list, lists.block_parts, work.blocks.keys);
    if (team.lane() == 0) lists.headers[work.list_index] = header;
  }
};

void launch_listing(const CommonParams& params, void* stream) {
  launch_aux_kernel(ListKeys{params}, params.schedule.work_limit, stream);
}

}  // namespace softfuse::cuda
