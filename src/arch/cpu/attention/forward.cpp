// Attention on the CPU: threads take tiles from the same schedule as a GPU's CTAs.
#include <algorithm>
#include <memory>
#include <vector>

#include "arch/cpu/architecture.h"
#include "arch/cpu/attention/kernel.h"
#include "arch/cpu/parallel.h"
#include "ops/attention/plan.h"
#include "ops/attention/schedule/find_work.h"
#include "ops/attention/schedule/layout.h"
#include "ops/attention/schedule/planner.h"

namespace softfuse::cpu {
namespace {

// KV splits are planned for this many threads, so the real number changes no bit of a result.
constexpr int kPlannedWorkers = 32;

// Tiles that go together read their keys once, but leave fewer work items to share out.
int count_tiles_together(const AttentionProblem& problem) {
  constexpr int kMinWorks = 2 * kPlannedWorkers;
  const int64_t rows = int64_t{problem.batch.query_count()} * problem.heads;
  // Together they would visit all the blocks that any of them keeps.
  if (problem.splitting.is_batch_invariant || problem.mask.needs_lists()) return 1;
  return static_cast<int>(std::clamp<int64_t>(rows / kTileRows / kMinWorks, 1, kMaxTiles));
}

KernelShape kernel_shape_for(const AttentionProblem& problem) {
  return {.workers = kPlannedWorkers,
          .tile_rows = count_tiles_together(problem) * kTileRows,
          .max_tile_heads = kTileRows,
          .block_keys = kBlockKeys,
          .partial_columns = round_up(problem.dim_v, Partials::kQuadColumns),
          .needs_counter = false};
}

// Each thread's own tile is not in the workspace: it comes from the heap.
class ForwardPlan : public AttentionPlan {
 public:
  ForwardPlan(const AttentionProblem& problem, const Hardware& hardware, const Context& /*context*/)
      : problem_(problem),
        isa_(isa_of(hardware)),
        schedule_(problem, kernel_shape_for(problem), 0, workspace) {}

  Explanation explain() const override {
    return {.kernel = text("attention_forward_", name(isa_)),
            .reason = "CPU tensors, and the widest vectors that this processor has. " +
                      schedule_.describe(problem_)};
  }

  void run(const AttentionResults& results, const Context& context) const override {
    int work_count = schedule_.work_limit;
    if (schedule_.planning == Planning::kPlanner) {
      plan_on_host(schedule_, problem_);
      work_count = schedule_.plan->total_work();
    } else if (schedule_.planning == Planning::kEachWorker) {
      const SingleSequencePlan plan(schedule_, problem_);
      work_count = 0;
      for (WorkRef ref{}; plan.look_up(work_count, ref);) ++work_count;
    }

    const ptrdiff_t columns = problem_.dim + problem_.dim_v;
    const double scores =
        1.0 * problem_.batch.query_count() * problem_.heads * (problem_.batch.keys.longest() + 1.0);
    const int workers =
        std::min(count_workers(context, scores * static_cast<double>(columns)), work_count);
    const ptrdiff_t tile_columns =
        count_tiles_together(problem_) * TileScratch::tile_columns(problem_);
    const ptrdiff_t own_columns =
        tile_columns + ceil_div<ptrdiff_t>(kBlockKeys * block_pitch(problem_), kTileRows);
    const auto scratch = std::make_unique_for_overwrite<TileColumn[]>(workers * own_columns);

    const KeyListShape list_shape{kBlockKeys};
    const ptrdiff_t list_size =
        problem_.mask.needs_lists()
            ? list_shape.most_blocks(problem_.mask, kTileRows, problem_.batch.keys.longest())
            : 0;
    std::vector<ListedBlock> lists(workers * list_size);
    auto* const kernel = with_isa(isa_, [](auto isa) { return &attend_tile<isa()>; });
    run_tasks(context, workers, work_count, [&](int worker, int64_t work_index) {
      TileColumn* const own = &scratch[worker * own_columns];
      Work work;
      find_work(schedule_, problem_, static_cast<int>(work_index), kBlockKeys, work);
      if (list_size > 0) {
        ListedBlock* const list = &lists[worker * list_size];
        const KeyLister<Solo> lister(problem_.mask, work.sequence, work.first_head, work.queries,
                                     list_shape, list);
        work.blocks.take(list, list_key_blocks(lister, list, 1, work.blocks.keys).blocks);
      }
      kernel({problem_,
              results,
              schedule_.partials,
              work,
              {own, reinterpret_cast<float*>(own + tile_columns)}});
    });

    if (schedule_.split_row_limit == 0) return;
    const SplitQueries split_queries(schedule_, problem_);
    const int64_t split_rows = int64_t{split_queries.size()} * problem_.heads;
    for_each_row(context, split_rows, 32 * problem_.dim_v, [&](int64_t row) {
      const SplitQuery query = split_queries[static_cast<int>(row / problem_.heads)];
      const auto head = static_cast<int>(row % problem_.heads);
      for (int column = 0; column < problem_.dim_v; column += Partials::kQuadColumns) {
        SplitRow split(problem_, results, schedule_.partials, query, head, column);
        split.combine_splits();
        split.store();
      }
    });
  }

 private:
  const AttentionProblem& problem_;
  Isa isa_;
  ScheduleLayout schedule_;
};

}  // namespace

const AttentionKernel kAttention{"CPU kernel", make<ForwardPlan>};

}  // namespace softfuse::cpu
