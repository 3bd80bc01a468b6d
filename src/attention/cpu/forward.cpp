#include "attention/cpu/forward.h"

#include <algorithm>
#include <vector>

#include "attention/cpu/kernel.h"
#include "attention/schedule.h"
#include "core/errors.h"
#include "cpu/parallel.h"

namespace softfuse::cpu {
namespace {

auto* kernel_for(Isa isa) {
  if constexpr (kHasX86Kernels) {
    if (isa == Isa::kAvx512) return &attend_tile<Isa::kAvx512>;
    if (isa == Isa::kAvx2) return &attend_tile<Isa::kAvx2>;
  }
  return &attend_tile<Isa::kBaseline>;
}

// The offsets have been checked.
std::vector<Slot> list_slots(const Batch& batch, const Tiling& tiling) {
  std::vector<Slot> slots;
  for (int index = 0; batch.is_packed() && index <= batch.size(); ++index) {
    const Sequence sequence = batch.packed_sequence(index, batch.size() + 1);
    slots.insert(slots.end(), tiling.tiles_along(sequence),
                 {sequence, static_cast<int>(slots.size())});
  }
  return slots;
}

}  // namespace

ForwardPlan::ForwardPlan(const AttentionProblem& problem, Isa isa)
    : problem_(problem),
      isa_(isa),
      shape_(TileShape::packing(kTileRows, problem.group(), kTileRows)) {}

Explanation ForwardPlan::explain() const {
  return {Backend::kCpu, text("attention_forward_", name(isa_)), workspace_bytes(),
          text("CPU tensors, and the widest vectors that this processor has. A tile is ",
               shape_.tokens, " queries of ", shape_.heads(), " heads by ", kBlockKeys, " keys.")};
}

void ForwardPlan::run(const AttentionResults& results, const Context& context) const {
  const Batch& batch = problem_.batch;
  const double rows = 1.0 * batch.queries.tokens * problem_.heads *
                      (batch.is_packed() ? 1 : batch.size());
  const double operations = rows * (batch.keys.tokens + 1.0) * (problem_.dim + problem_.dim_v);
  Schedule schedule =
      make_schedule(problem_, {shape_, kBlockKeys}, count_workers(context, operations));
  std::vector<Slot> slots = list_slots(batch, schedule.tiling);
  schedule.slots = slots.data();
  const int64_t tickets =
      batch.is_packed() ? std::ssize(slots) * schedule.strips : schedule.ticket_limit;

  const ptrdiff_t columns = problem_.dim + problem_.dim_v;
  const ptrdiff_t block_floats = ptrdiff_t{kBlockKeys} * std::max(problem_.dim, problem_.dim_v);
  std::vector<TileColumn> tiles(schedule.workers * columns);
  std::vector<float> blocks(schedule.workers * block_floats);

  auto* const kernel = kernel_for(isa_);
  run_tasks(context, schedule.workers, tickets, [&](int worker, int64_t ticket) {
    TileColumn* const own = &tiles[worker * columns];
    kernel({problem_,
            results,
            shape_,
            schedule.work(problem_, static_cast<int>(ticket)),
            {own, own + problem_.dim, &blocks[worker * block_floats]}});
  });
}

}  // namespace softfuse::cpu
