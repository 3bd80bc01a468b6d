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
#include "arch/sm90/attention_wide/consumer.cuh"
#include "arch/sm90/attention_wide/launch.cuh"
#include "arch/sm90/attention_wide/producer.cuh"

namespace softfuse::sm90::wide {

template <int kVariant, Scores kScores>
void launch_forward(const Params& params, void* stream) {
  using Own = Config<kVariants[kVariant].arithmetic, kScores>;
  launch_clusters<SharedStorage<Own>, Producer<Own>, Consumer<Own>>(params, params.schedule.workers,
                                                                    stream);
}

template void launch_forward<SOFTFUSE_VARIANT, Scores::SOFTFUSE_SCORES>(const Params&, void*);

}  // namespace softfuse::sm90::wide
