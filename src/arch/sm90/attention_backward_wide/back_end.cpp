// The host's side of the wide backward kernel.
#include "arch/cuda/attention_backward/back_end.h"

#include <algorithm>
#include <vector>

#include "arch/cuda/tile/fragment_map.h"
#include "arch/sm90/architecture.h"
#include "arch/sm90/attention_backward_wide/params.h"
#include "ops/attention/backward/query_splits.h"

namespace softfuse::backward::wide {
namespace {

using sm90::wide::kBlockKeys;
using sm90::wide::kBlockRows;
using sm90::wide::kBoxRows;

struct SidePlan {
  ClusterShape cluster;
  int value_parts;
  Schedule schedule;
  int clusters;
  int64_t probs_bytes;
  size_t sum_floats;
  TileLists lists{};
};

class WideBackEnd : public GpuBackEnd {
 public:
  using GpuBackEnd::GpuBackEnd;

  int block_rows() const override { return kBlockKeys; }

  // The sides run one after the other, so they share their room.
  void plan(const CommonParams& params, Memory& memory) override {
    size_t probs_bytes = 0;
    size_t sum_floats = 0;
    for (const Side side : {Side::kKeys, Side::kQueries}) {
      const SidePlan& plan = sides_.emplace_back(plan_side(params, side));
      probs_bytes =
          std::max<size_t>(probs_bytes, plan.probs_bytes * plan.clusters * plan.cluster.down);
      sum_floats = std::max(sum_floats, plan.sum_floats);
    }
    plan_order(sides_[0].lists, sides_[0].schedule, memory);
    for (SidePlan& plan : sides_)
      plan_lists(plan.lists, plan.schedule, kBlockKeys, plan.clusters, sm90::wide::kWorkStages,
                 memory);
    memory.reserve(probs_, probs_bytes);
    memory.reserve(sums_, sum_floats);
    plan_operands(params, memory, cuda::RowReader::kTma);
  }

  int splits_to_add() const override { return sides_.front().schedule.splits; }

  Explanation explain() const override {
    return {.kernel = text("attention_backward_wide_", name(arithmetic_), cuda::suffix(scores_)),
            .reason =
                "A Hopper GPU, and float32 or head dims past 256. The tiles of dK and dV, and then "
                "those of dQ, compute their own P and dS, and pass them through the workspace." +
                describe_query_splits(sides_.front().schedule)};
  }

  void run_tiles(const CommonParams& params) const override {
    for (const SidePlan& plan : sides_) {
      sort_tiles(params, plan.schedule, plan.lists, context_.stream);
      const cuda::Repack* other = operands_of(opposite(plan.schedule.side));
      const Params kernel_params{params,
                                 {plan.cluster, probs_, plan.probs_bytes},
                                 plan.schedule,
                                 plan.lists,
                                 plan.value_parts,
                                 sums_,
                                 map_side(params, operands_of(plan.schedule.side), kBoxRows),
                                 map_side(params, other, kBoxRows),
                                 map_side(params, other, kPanelRowBytes / size_of(dtype_))};
      cuda::with_variant<kVariants>(
          static_cast<size_t>(arithmetic_), scores_, [&]<int kVariant, Scores kScores> {
            launch_tiles<kVariant, kScores>(kernel_params, plan.clusters, context_.stream);
          });
    }
  }

 private:
  SidePlan plan_side(const CommonParams& params, Side side) const {
    constexpr int kMaxProbsBytes = 2 << 20;  // For each 128 rows
    const bool is_of_keys = side == Side::kKeys;
    const Offsets& own = is_of_keys ? problem_.batch.keys : problem_.batch.queries;

    const int columns = columns_for(arithmetic_, scores_);
    const int step_bytes =
        (is_of_keys ? 2 : 1) * kBlockRows * kBlockKeys * size_of(problem_.q.dtype);
    const int across = problem_.dim > columns && (!is_of_keys || problem_.dim_v > columns) ? 2 : 1;
    const auto count_parts = [&](int width) { return round_up(ceil_div(width, columns), across); };
    const ClusterShape cluster{across == 1 && own.tokens > kBlockRows ? 2 : 1, across, columns,
                               count_parts(problem_.dim), kMaxProbsBytes / step_bytes};

    const int workers = problem_.count_workers(
        sm90::wide::count_clusters(cluster.size(), hardware_.device), cluster.size());
    const Schedule schedule = make_split_schedule(params, side, cluster.rows(), workers);
    const int clusters = std::min(workers, schedule.work_count);
    const int value_parts = is_of_keys ? count_parts(problem_.dim_v) : 0;
    const int64_t steps = int64_t{most_blocks(problem_, side, cluster.rows(), kBlockKeys)} *
                          (is_of_keys ? problem_.group() : 1);
    const size_t sum_floats =
        size_t{1} * clusters * cluster.rows() * (cluster.parts + value_parts) * columns;
    const int64_t probs_bytes = std::min<int64_t>(steps, cluster.segment_blocks) * step_bytes;
    const bool has_segments = steps > cluster.segment_blocks;
    return {cluster, value_parts, schedule, clusters, probs_bytes, has_segments ? sum_floats : 0};
  }

  Arithmetic arithmetic_ = cuda::arithmetic_of(problem_);
  Scores scores_ = kVariants[static_cast<size_t>(arithmetic_)].local_bytes.leanest_for(
      cuda::scores_of(problem_));
  std::vector<SidePlan> sides_;
  std::byte* probs_ = nullptr;
  float* sums_ = nullptr;
};

std::string refuse(const AttentionProblem& problem) { return sm90::refuse_clusters_of(2, problem); }

}  // namespace
}  // namespace softfuse::backward::wide

const softfuse::AttentionBackwardKernel softfuse::sm90::kWideAttentionBackward{
    "wide sm90 kernel", make<backward::wide::WideBackEnd>, backward::wide::refuse};
