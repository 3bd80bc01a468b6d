// The host's side of the forward kernel for large head dims and float32.
#include "arch/cuda/attention/forward.h"
#include "arch/cuda/tile/fragment_map.h"
#include "arch/sm90/architecture.h"
#include "arch/sm90/attention_wide/params.h"

namespace softfuse::sm90::wide {
namespace {

// Clusters with tiles of one length would all store at once, and share L2's limit on writes. So
// their starts are spread over the time of a round, if the call is long enough to afford it. They
// start in pairs, which then fetch the two tiles of a head together and share its keys in L2.
int stagger_ns(const cuda::CommonParams& params) {
  constexpr int kNsPerRowByte = 5;
  constexpr int kManyTiles = 48;  // For each cluster
  const AttentionProblem& problem = params.problem;
  const Schedule& schedule = params.schedule;
  if (schedule.is_planned() || schedule.ordering_band.is_bounded() ||
      schedule.work_limit < kManyTiles * schedule.workers)
    return 0;
  const int round_ns = (problem.dim + problem.dim_v) * size_of(problem.q.dtype) * kNsPerRowByte;
  return round_ns / ((schedule.workers + 1) / 2);
}

class WidePlan : public cuda::ForwardPlan {
 public:
  WidePlan(const AttentionProblem& problem, Device device, const ClusterShape& cluster)
      : ForwardPlan(problem, device,
                    {.workers = problem.count_workers(count_clusters(cluster.size(), device),
                                                      cluster.size()),
                     .tile_rows = cluster.rows(),
                     .max_tile_heads = kBoxRows,
                     .block_keys = kBlockKeys,
                     .partial_columns = cluster.parts * cluster.columns,
                     .partial_parts = cluster.parts,
                     .segment_blocks = cluster.segment_blocks,
                     .tiles_in_hand = kWorkStages},
                    cuda::RowReader::kTma),
        arithmetic_(cuda::arithmetic_of(problem)) {
    const int64_t blocks = min(shape_.most_blocks(problem), cluster.segment_blocks);
    memory_ = {cluster, nullptr, blocks * kBlockKeys * kBlockRows * size_of(problem.q.dtype)};
    workspace.reserve(memory_.probs, memory_.probs_bytes * schedule_.workers * cluster.down);
  }

  Explanation explain() const override {
    const ClusterShape& cluster = memory_.cluster;
    return {.kernel = text("attention_wide_", name(arithmetic_), cuda::suffix(scores_)),
            .reason = text("A Hopper GPU, and float32 or head dims past 256. Two GEMMs, in ",
                           shape_.workers, " clusters of ", cluster.size(),
                           " CTAs, with P for up to ", cluster.segment_blocks * kBlockKeys,
                           " keys at a time in the workspace. ", describe(false))};
  }

 private:
  void launch_tiles(const cuda::CommonParams& common, void* stream) const override {
    const int step_keys = kPanelRowBytes / size_of(problem_.q.dtype);
    const Params params{make_params(common, kBoxRows, step_keys), memory_, stagger_ns(common)};
    cuda::with_variant<kVariants>(
        static_cast<size_t>(arithmetic_), scores_,
        [&]<int kVariant, Scores kScores> { launch_forward<kVariant, kScores>(params, stream); });
  }

  Arithmetic arithmetic_;
  Scores scores_ = kVariants[static_cast<size_t>(arithmetic_)].local_bytes.leanest_for(
      cuda::scores_of(problem_));
  ClusterMemory memory_;
};

std::unique_ptr<AttentionPlan> make_plan(const AttentionProblem& problem, const Hardware& hardware,
                                         const Context& /*context*/) {
  return std::make_unique<WidePlan>(problem, hardware.device, ClusterShape::choose(problem));
}

std::string refuse(const AttentionProblem& problem) {
  if (problem.pages) return "the wide kernel reads no paged cache";
  return refuse_clusters_of(ClusterShape::choose(problem).size(), problem);
}

}  // namespace
}  // namespace softfuse::sm90::wide

const softfuse::AttentionKernel softfuse::sm90::kWideAttention{"wide sm90 kernel", wide::make_plan,
                                                               wide::refuse};
