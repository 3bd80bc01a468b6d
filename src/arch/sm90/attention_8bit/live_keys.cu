// The auxiliary kernels that find each slot's sequence, and the keys that a mask leaves alive.
#include "arch/cuda/team.cuh"
#include "arch/sm90/attention_8bit/params.h"
#include "ops/attention/offset_faults.h"
#include "ops/attention/schedule/find_work.h"

namespace softfuse::sm90::eight_bit {

// One item, for a packed batch.
struct AssignSlots {
  SOFTFUSE_INLINE void run(auto team, int64_t /*item*/) const {
    const OffsetFaults faults = find_faults(team, batch);
    for_each_in(team, {0, blocks.slots}, [&](int slot) { blocks.owners[slot] = -1; });
    team.sync();
    for_each_in(team, {0, batch.size()}, [&](int index) {
      const Sequence sequence = blocks.sequences[index] = sequence_of(batch, index, faults);
      int* const owners = blocks.owners + Blocks::first_slot(batch, sequence);
      for (int block = 0; block < ceil_div(sequence.keys.size(), kBlockKeys); ++block)
        owners[block] = index;
    });
  }

  Batch batch;
  Blocks blocks;
};

// For each work index.
struct MarkListedKeys : QuantiseParams {
  SOFTFUSE_DEVICE void run(auto team, int64_t item) const {
    Work work;
    if (!find_work</*kMayBePaged=*/false>(schedule, problem, static_cast<int>(item), kBlockKeys,
                                          work))
      return;
    if (work.first_head > 0 && !problem.mask.varies_with_head) return;
    ListedBlock* const list = schedule.lists.first_of(work);
    ListHeader header = schedule.lists.headers[work.list_index];
    mark(team, work, list, header.blocks);
    // Later segments borrow the first one's list, which is then made again.
    for (bool is_borrowed = header.rest > 0; is_borrowed;) {
      is_borrowed = header.rest > 0;
      const KeyLister<decltype(team)> lister(problem.mask, work.sequence, work.first_head,
                                             work.queries, schedule.lists.shape, list);
      const Range keys{is_borrowed ? header.rest : work.blocks.keys.begin, work.blocks.keys.end};
      header = list_key_blocks(lister, list, 1, keys);
      mark(team, work, list, header.blocks);
    }
  }

 private:
  SOFTFUSE_DEVICE void mark(auto team, const Work& work, const ListedBlock* list, int count) const {
    uint32_t* const words = blocks.live_words_at(problem.mask, work.kv_head,
                                                 Blocks::first_slot(problem.batch, work.sequence));
    team.sync();
    for_each_in(team, {0, count * kBlockWords}, [&](int index) {
      const Range keys = list[index / kBlockWords].rows;
      const int word = keys.begin / kBlockKeys * kBlockWords + index % kBlockWords;
      const uint32_t bits = keys.bits_from(32 * word);
      if (bits != 0 && (words[word] & bits) != bits) atomicOr(&words[word], bits);
    });
    team.sync();
  }
};

void launch_find_live_keys(const QuantiseParams& params, void* stream) {
  const AttentionProblem& problem = params.problem;
  const Blocks& blocks = params.blocks;
  if (problem.batch.is_packed())
    cuda::launch_aux_kernel(AssignSlots{problem.batch, blocks}, 1, stream);
  if (blocks.live_words == nullptr) return;
  const int64_t words =
      blocks.live_words_at(problem.mask, problem.kv_heads - 1, blocks.slots) - blocks.live_words;
  cuda::launch_aux_kernel(ClearWords{blocks.live_words}, words / 2, stream);
  cuda::launch_aux_kernel(MarkListedKeys{params}, params.schedule.work_limit, stream);
}

}  // namespace softfuse::sm90::eight_bit
