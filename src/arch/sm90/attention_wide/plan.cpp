#include "arch/sm90/attention_wide/plan.h"

#include <algorithm>

#include "arch/sm90/attention_wide/params.h"
#include "base/errors.h"

namespace softfuse::sm90::wide {
namespace {

// Clusters with tiles of one length would all store at once, and share L2's limit on writes. So
// their starts are spread over the time of a round, if the call is long enough to afford it. They
// start in pairs, which then fetch the two tiles of a head together and share its keys in L2.
int stagger_ns(const ForwardParams& params) {
  constexpr int kNsPerRowByte = 5;
  constexpr int kManyTiles = 48;  // For each cluster
  const AttentionProblem& problem = params.problem;
  const Schedule& schedule = params.schedule;
  if (schedule.is_planned() || problem.band.is_bounded() ||
      schedule.work_limit < kManyTiles * schedule.workers)
    return 0;
  const int round_ns = (problem.dim + problem.dim_v) * size_of(problem.q.dtype) * kNsPerRowByte;
  return round_ns / ((schedule.workers + 1) / 2);
}

}  // namespace

Plan::Plan(const AttentionProblem& problem, Device device)
    : arithmetic_(cuda::arithmetic_of(problem)),
      is_plain_(problem.modifier.is_plain()),
      cluster_(ClusterShape::choose(problem)),
      kernel_shape_{.workers = count_clusters(cluster_.size(), device),
                    .tile_rows = cluster_.rows(),
                    .max_tile_heads = kBoxRows,
                    .block_keys = kBlockKeys,
                    .partial_columns = cluster_.parts * cluster_.columns,
                    .partial_parts = cluster_.parts},
      probs_bytes_(int64_t{std::min(count_blocks({0, problem.batch.keys.longest()}, kBlockKeys),
                                    cluster_.segment_blocks)} *
                   kBlockKeys * kBlockRows * size_of(problem.q.dtype)) {}

void Plan::reserve_probs(int clusters, WorkspaceLayout& workspace) {
  probs_offset_ = workspace.reserve(probs_bytes_ * clusters * cluster_.down);
}

std::string Plan::kernel_name() const {
  return text("attention_wide_", name(arithmetic_), is_plain_ ? "_plain" : "_modified");
}

std::string Plan::describe() const {
  return text("Two GEMMs, in ", kernel_shape_.workers, " clusters of ", cluster_.size(),
              " CTAs, with P for up to ", segment_keys(), " keys at a time in the workspace.");
}

void Plan::launch(const ForwardParams& params, std::byte* workspace, void* stream) const {
  const Params all{params, {cluster_, workspace + probs_offset_, probs_bytes_}, stagger_ns(params)};
  cuda::with_variant<kVariants>(
      static_cast<size_t>(arithmetic_), cuda::scores_of(params.problem.modifier),
      [&]<int kVariant, Scores kScores> { launch_forward<kVariant, kScores>(all, stream); });
}

}  // namespace softfuse::sm90::wide
