// The host's side of the wide backward kernel.
#include "arch/cuda/attention_backward/back_end.h"

#include <algorithm>
#include <vector>

#include "arch/cuda/tile/fragment_map.h"
#include "arch/sm90/architecture.h"
#include "arch/sm90/attention_backward_wide/params.h"
#include "base/errors.h"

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
  size_t sum_bytes;
};

class WideBackEnd : public GpuBackEnd {
 public:
  WideBackEnd(const AttentionProblem& problem, const Hardware& hardware, const Context& context)
      : GpuBackEnd(problem, hardware, context),
        arithmetic_(cuda::arithmetic_of(problem)),
        scores_(problem.modifier.is_plain() ? Scores::kPlain : Scores::kBiased) {}

  int block_rows() const override { return kBlockKeys; }

  // The sides run one after the other, so they share their room.
  void plan(const CommonParams& params, Memory& memory) override {
    size_t probs_bytes = 0;
    size_t sum_bytes = 0;
    for (const Side side : {Side::kKeys, Side::kQueries}) {
      const SidePlan& plan = sides_.emplace_back(plan_side(params, side));
      probs_bytes =
          std::max<size_t>(probs_bytes, plan.probs_bytes * plan.clusters * plan.cluster.down);
      sum_bytes = std::max(sum_bytes, plan.sum_bytes);
    }
    probs_offset_ = memory.layout.reserve(probs_bytes);
    sums_offset_ = memory.layout.reserve(sum_bytes);
    operands_.emplace(params, memory.layout, cuda::RowReader::kTma);
  }

  Explanation explain() const override {
    return {Backend::kSm90,
            text("attention_backward_wide_", name(arithmetic_),
                 scores_ == Scores::kPlain ? "_plain" : "_modified"),
            0,
            "A Hopper GPU, and float32 or head dims past 256. The tiles of dK and dV, and then "
            "those of dQ, "
            "compute their own P and dS, and pass them through the workspace."};
  }

  void run_tiles(const CommonParams& params, std::byte* workspace) const override {
    const auto map = [&](Side side, int box_rows) {
      return map_side(params, operands_.value(), workspace, side, box_rows);
    };
    for (const SidePlan& plan : sides_) {
      const Side side = plan.schedule.side;
      const Side other = opposite(side);
      const Params kernel_params{params,
                                 {plan.cluster, workspace + probs_offset_, plan.probs_bytes},
                                 plan.schedule,
                                 plan.value_parts,
                                 reinterpret_cast<float*>(workspace + sums_offset_),
                                 map(side, kBoxRows),
                                 map(other, kBoxRows),
                                 map(other, kPanelRowBytes / size_of(params.problem.q.dtype))};
      cuda::with_variant<kVariants>(
          static_cast<size_t>(arithmetic_), scores_, [&]<int kVariant, Scores kScores> {
            launch_tiles<kVariant, kScores>(kernel_params, plan.clusters, stream_);
          });
    }
  }

 private:
  SidePlan plan_side(const CommonParams& params, Side side) const {
    const AttentionProblem& problem = params.problem;
    constexpr int kMaxProbsBytes = 2 << 20;  // For each 128 rows
    const bool is_of_keys = side == Side::kKeys;
    const Offsets& own = is_of_keys ? problem.batch.keys : problem.batch.queries;
    const Offsets& other = is_of_keys ? problem.batch.queries : problem.batch.keys;
    const int columns = columns_for(arithmetic_, scores_);
    const int step_bytes =
        (is_of_keys ? 2 : 1) * kBlockRows * kBlockKeys * size_of(problem.q.dtype);
    const int across = problem.dim > columns && (!is_of_keys || problem.dim_v > columns) ? 2 : 1;
    const auto count_parts = [&](int width) { return round_up(ceil_div(width, columns), across); };
    const ClusterShape cluster{across == 1 && own.tokens > kBlockRows ? 2 : 1, across, columns,
                               count_parts(problem.dim), kMaxProbsBytes / step_bytes};

    const int workers = sm90::wide::count_clusters(cluster.size(), hardware_.device);
    const Schedule schedule = make_schedule(params, side, cluster.rows(), workers);
    const int clusters = std::min(workers, schedule.work_count);
    const int value_parts = is_of_keys ? count_parts(problem.dim_v) : 0;
    const int64_t steps =
        int64_t{ceil_div(other.longest(), kBlockKeys)} * (is_of_keys ? problem.group() : 1);
    const size_t sum_bytes =
        sizeof(float) * clusters * cluster.rows() * (cluster.parts + value_parts) * columns;
    return {cluster,
            value_parts,
            schedule,
            clusters,
            std::min<int64_t>(steps, cluster.segment_blocks) * step_bytes,
            steps > cluster.segment_blocks ? sum_bytes : 0};
  }

  Arithmetic arithmetic_;
  Scores scores_;
  std::vector<SidePlan> sides_;
  size_t probs_offset_ = 0;
  size_t sums_offset_ = 0;
};

}  // namespace
}  // namespace softfuse::backward::wide

namespace softfuse {

const AttentionBackwardKernel sm90::kWideAttentionBackward{"wide sm90 kernel",
                                                           make<backward::wide::WideBackEnd>};

}  // namespace softfuse
