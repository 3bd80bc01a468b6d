// The MLA kernel's constants, and the shared memory through which its warps talk.
#pragma once

#include "arch/sm90/attention/sources/page_walk.cuh"
#include "arch/sm90/attention_mla/direct_stores.cuh"
#include "arch/sm90/attention_mla/variants.h"

namespace softfuse::sm90::mla {

template <class Kv, class Input, int kVariant>
struct Config
    : ForwardConfig<Kv, Input, fused_variant_for(kVariants[kVariant].source), Scores::kPlain> {
  static constexpr Variant kRow = kVariants[kVariant];
  static constexpr int kConsumers = 3;
  static constexpr int kThreads = (1 + kConsumers) * ptx::kWarpgroupThreads;
  static constexpr int kProducerRegisters = 56;
  static constexpr int kScoreRegisters = 120;
  static constexpr int kValueRegisters = 168;
  static constexpr bool kSchedulesInLane = false;
  // Q K^T with so few keys is bound by shared memory, so this much of Q stays in registers.
  static constexpr int kHeldColumns = 288;

  // The stages leave no room to stage the results.
  using Staging = DirectStores<Config::kOwnColumns>;
  static void takes_tma() = delete;
  static void out_map() = delete;

  static SOFTFUSE_DEVICE int blocks_ahead(const Work& /*work*/) { return 4; }
};

// A warpgroup's threads that hold the same rows.
inline constexpr int kQuads = ptx::kWarpgroupThreads / 4;

// One block's P, in the fragments of its A operand.
struct ProbsStage {
  uint4 fragments[2][ptx::kWarpgroupThreads];
  float2 factors[kQuads];  // For the sums so far, where a row's reference has moved
};

struct RowStates {
  SOFTFUSE_DEVICE SoftmaxState state(int row) const { return of_row[row]; }

  SoftmaxState of_row[tile::kThreadRows];
};

}  // namespace softfuse::sm90::mla

namespace softfuse::sm90 {

//   pipeline   filled by                        released by
//   queries    warp 2                           the score warps
//   keys       warps 0 and 1                    the value warps, which come after the score warps
//   probs      the score warps                  the value warps
template <class Kv, class Input, int kVariant>
struct SharedStorage<mla::Config<Kv, Input, kVariant>> {
  using Config = mla::Config<Kv, Input, kVariant>;
  static constexpr int kValueWarps = 2 * ptx::kWarpgroupWarps;

  SOFTFUSE_DEVICE void init_barriers() {
    scheduler.init(1, ptx::kWarpgroupWarps + kValueWarps + Config::kWarps);
    query_pipelines[0].init(ptx::kWarpgroupWarps);
    key_pipeline.init(kValueWarps, Config::kWidens ? 2 : 1);
    probs_pipeline.init(kValueWarps, ptx::kWarpgroupWarps);
    kv.init_barriers();
    ptx::fence_mbarrier_init();
  }

  typename Config::QueryTile queries[1][1];
  typename Config::KeyTile keys[Config::kRow.key_stages];
  typename Config::template Storage<Config> kv;
  mla::ProbsStage probs;
  mla::RowStates states[kWorkStages][mla::kQuads];  // They come with a tile's last P.
  tile::Scheduler<WorkTileWithSinks, kWorkStages, /*kSpansCluster=*/false> scheduler;

  tile::Pipeline<1> query_pipelines[1];
  tile::Pipeline<Config::kRow.key_stages> key_pipeline;
  tile::Pipeline<1> probs_pipeline;
};

}  // namespace softfuse::sm90
