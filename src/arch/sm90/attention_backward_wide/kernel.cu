// Attention backward on Hopper, for head dims too large to fuse and for float32. It runs once for
// each side, on the parts of the wide forward kernel. docs/design/backward.md describes it.
//
// The build compiles this file once for each kernel in variants.h.
#include "arch/sm90/attention_backward/fetch.cuh"
#include "arch/sm90/attention_backward/row_runs.cuh"
#include "arch/sm90/attention_backward_wide/consumer.cuh"
#include "arch/sm90/attention_wide/launch.cuh"

namespace softfuse::backward::wide {
namespace {

template <class Config>
class Producer {
 public:
  static constexpr bool kFetchesByWarp = Config::kLists;

  SOFTFUSE_DEVICE Producer(const Params& params, SharedStorage<Config>& shared)
      : params_(params), shared_(shared), filler_(params, shared) {}

  SOFTFUSE_DEVICE void run() {
    shared_.scheduler.template for_each_work<Config::kLists>([&](const Work& work) {
      const auto compute_probs = [&](const Segment& segment) {
        for_each_round<Config>(params_, segment, [&](int step) { load_for_scores(segment, step); });
        filler_.await_probs();
      };
      walk<Config>(params_, work, compute_probs,
                   [&](const Segment& segment, int part) { load_for_part(segment, part); });
    });
  }

  static SOFTFUSE_DEVICE void fetch(const Params& params, SharedStorage<Config>& shared) {
    ptx::prefetch_parameters<CommonParams>(params);
    ptx::prefetch_parameters(params.schedule);
    fetch_tiles<Config::kLists, Config::kSide>(params, params.schedule, params.lists,
                                               blockIdx.x / params.cluster.size(), shared.scheduler,
                                               [](const Work& /*done*/) {});
  }

 private:
  static constexpr bool kIsOfKeys = Config::kSide == Side::kKeys;

  static SOFTFUSE_DEVICE tile::RowRun run_of(const Segment& segment, int step) {
    return other_run<Config::kLists>(segment.work, segment.block(step),
                                     segment.other_head<Config::kLists>(step), kBlockKeys);
  }
  static SOFTFUSE_DEVICE sm90::wide::TmaSource source_of(const SideMaps& maps, bool is_second) {
    return {is_second ? maps.second : maps.first, ptx::cache_policy(ptx::Reuse::kUsual)};
  }

  SOFTFUSE_DEVICE void load_for_scores(const Segment& segment, int first_step) {
    const tile::RowRun rows =
        own_run(segment.work, params_.cluster.rows() - filler_.coord().row * kBlockRows);
    tile::RowRun blocks[Config::kOwnBlocks];
#pragma unroll
    for (int own = 0; own < Config::kOwnBlocks; ++own)
      blocks[own] = run_of(segment, min(first_step + own, segment.steps - 1));
#pragma unroll 1
    for (int operand = 0; operand < 2; ++operand) {
      filler_.load_for_scores(source_of(params_.own, operand), rows, kBoxRows,
                              source_of(params_.other, operand), blocks,
                              operand == 0 ? params_.problem.dim : params_.problem.dim_v);
    }
  }

  SOFTFUSE_DEVICE void load_for_part(const Segment& segment, int part) {
    const ClusterShape& cluster = params_.cluster;
    if (segment.is_last && part + cluster.across >= cluster.parts + params_.value_parts)
      shared_.scheduler.request_by_warp();
    const bool is_of_values = kIsOfKeys && part >= cluster.parts;
#pragma unroll 1
    for (int step = 0; step < segment.steps; ++step) {
      filler_.load_for_values(matrix_of<Config>(step, is_of_values),
                              sm90::wide::probs_policy(segment.steps),
                              source_of(params_.other_by_step, is_of_values), run_of(segment, step),
                              is_of_values ? part - cluster.parts : part);
    }
  }

  const Params& params_;
  SharedStorage<Config>& shared_;
  sm90::wide::StageFiller<Config> filler_;
};

template <class Config>
void launch_side(const Params& params, int clusters, void* stream) {
  sm90::wide::launch_clusters<SharedStorage<Config>, Producer<Config>, Consumer<Config>>(
      params, clusters, stream);
}

}  // namespace

template <int kVariant, Scores kScores>
void launch_tiles(const Params& params, int clusters, void* stream) {
  constexpr Arithmetic kArithmetic = kVariants[kVariant].arithmetic;
  params.schedule.side == Side::kKeys
      ? launch_side<Config<kArithmetic, kScores, Side::kKeys>>(params, clusters, stream)
      : launch_side<Config<kArithmetic, kScores, Side::kQueries>>(params, clusters, stream);
}

template void launch_tiles<SOFTFUSE_VARIANT, Scores::SOFTFUSE_SCORES>(const Params&, int, void*);

}  // namespace softfuse::backward::wide
