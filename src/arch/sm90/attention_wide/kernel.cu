// Attention forward on Hopper, for head dims too large to fuse and for float32: two large GEMMs,
// with P between them in the workspace. docs/design/wide.md describes it.
//
//   cluster_shape.h           how a cluster shares a tile
//   stages.cuh                the stages, and who signals and awaits each mbarrier
//   producer.cuh              warp 0 of the producer warpgroup
//   ../attention/fetch.cuh    its warp 1, the tile scheduler, in a cluster's first CTA
//   consumer.cuh              the other two warpgroups
//
// The build compiles this file once for each kernel in variants.h.
#include "arch/sm90/attention/fetch.cuh"
#include "arch/sm90/attention_wide/consumer.cuh"
#include "arch/sm90/attention_wide/launch.cuh"
#include "arch/sm90/attention_wide/producer.cuh"

namespace softfuse::sm90::wide {
namespace {

template <class Config>
struct Forward {
  using Params = wide::Params;
  using Shared = SharedStorage<Config>;

  static SOFTFUSE_DEVICE void load(const Params& params, Shared& shared) {
    Producer<Config>(params, shared).run();
  }

  static SOFTFUSE_DEVICE void schedule(const Params& params, Shared& shared) {
    const ClusterShape& cluster = params.cluster;
    const Worker worker{static_cast<int>(blockIdx.x) / cluster.size(), cluster.rows(),
                        cluster.segment_blocks};
    Fetcher<Config, Shared>(params, shared, worker).run(worker.index / 2 * params.stagger_ns);
  }

  static SOFTFUSE_DEVICE void consume(const Params& params, Shared& shared, int warp) {
    Consumer<Config>(params, shared, warp).run();
  }
};

}  // namespace

template <int kVariant, Scores kScores>
void launch_forward(const Params& params, void* stream) {
  constexpr Arithmetic kArithmetic = kVariants[kVariant].arithmetic;
  launch_clusters<Forward<Config<kArithmetic, kScores>>>(params, params.schedule.workers, stream);
}

template void launch_forward<SOFTFUSE_VARIANT, Scores::SOFTFUSE_SCORES>(const Params&, void*);

}  // namespace softfuse::sm90::wide
