// The backward pass on the CPU. Tiles of queries and tiles of keys compute their own scores, so no
// two threads share a sum.
#include <algorithm>
#include <vector>

#include "arch/cpu/architecture.h"
#include "arch/cpu/attention_backward/kernel.h"
#include "arch/cpu/parallel.h"
#include "ops/attention/backward/back_end.h"
#include "ops/attention/backward/block_list.h"
#include "ops/attention/backward/query_splits.h"

namespace softfuse::backward {
namespace {

class CpuBackEnd : public BackEnd {
 public:
  CpuBackEnd(const AttentionProblem& /*problem*/, const Hardware& hardware, const Context& context)
      : isa_(cpu::isa_of(hardware)), context_(context) {}

  int block_rows() const override { return kCpuBlockRows; }

  void plan(const CommonParams& params, Memory& /*memory*/) override {
    // Not the real number of threads, on which the bits must not depend.
    constexpr int kUsualWorkers = 8;
    for (const Side side : {Side::kKeys, Side::kQueries}) {
      schedules_.push_back(make_split_schedule(params, side, cpu::kTileRows, kUsualWorkers));
    }
  }

  int splits_to_add() const override { return schedules_.front().splits; }

  Explanation explain() const override {
    return {.kernel = text("attention_backward_", cpu::name(isa_)),
            .reason = "CPU tensors, and the widest vectors that this processor has." +
                      describe_query_splits(schedules_.front())};
  }

  void run(const AuxKernel& kernel, int64_t items) const override {
    std::visit([&](const auto& chosen) { cpu::run_aux_kernel(context_, chosen, items); }, kernel);
  }

  void run_tiles(const CommonParams& params) const override {
    const AttentionProblem& problem = params.problem;
    const ptrdiff_t columns = problem.dim + problem.dim_v;
    const double scores =
        1.0 * problem.batch.query_count() * problem.heads * problem.batch.keys.longest();
    const int threads = cpu::count_workers(context_, 2 * scores * static_cast<double>(columns));
    std::vector<cpu::TileColumn> tiles(threads * columns * 2);
    std::vector<float> blocks(threads * columns * kCpuBlockRows);
    auto* const differentiate =
        cpu::with_isa(isa_, [](auto isa) { return &differentiate_tile<isa()>; });

    for (const Schedule& schedule : schedules_) {
      const int work_count = schedule.count_work(params);
      const int64_t list_size = list_capacity(problem, schedule, kCpuBlockRows);
      std::vector<ListedBlock> lists(threads * list_size);
      auto* const list = schedule.side == Side::kKeys ? list_blocks<Side::kKeys, Solo>
                                                      : list_blocks<Side::kQueries, Solo>;
      cpu::run_tasks(
          context_, std::min(threads, work_count), work_count, [&](int worker, int64_t work_index) {
            Work work;
            if (!schedule.find_work(params, static_cast<int>(work_index), work)) return;
            if (list_size > 0)
              list({}, params, schedule, kCpuBlockRows, false, &lists[worker * list_size], work);
            cpu::TileColumn* const own = &tiles[worker * columns * 2];
            differentiate({params, schedule.side, work, schedule.head_group_of(work), own,
                           own + columns, &blocks[worker * columns * kCpuBlockRows]});
          });
    }
  }

 private:
  cpu::Isa isa_;
  const Context& context_;
  std::vector<Schedule> schedules_;
};

}  // namespace
}  // namespace softfuse::backward

const softfuse::AttentionBackwardKernel softfuse::cpu::kAttentionBackward{
    "CPU kernel", make<backward::CpuBackEnd>};
