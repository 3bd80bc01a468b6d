// The MLA kernel's constants, and the shared memory through which its warps talk.
#pragma once

#include "arch/sm90/attention/shared_storage.cuh"
#include "arch/sm90/attention_mla/direct_stores.cuh"
#include "arch/sm90/attention_mla/key_ring.cuh"

namespace softfuse::sm90::mla {

template <class Kv, class Input, int kVariant>
struct Config
    : ForwardConfig<Kv, Input, fused_variant_for(kVariants[kVariant].source), Scores::kPlain> {
  static constexpr int kBlockKeys = mla::kBlockKeys;
  static constexpr int kConsumers = 3;
  static constexpr int kThreads = (1 + kConsumers) * ptx::kWarpgroupThreads;
  static constexpr int kProducerRegisters = 56;
  static constexpr int kScoreRegisters = 136;
  static constexpr int kValueRegisters = 160;
  static constexpr bool kSchedulesInLane = false;
  static constexpr bool kLoadsValues = false;

  // The stages leave no room to stage the results.
  using Staging = DirectStores<Config::kOwnColumns>;
  static void takes_tma() = delete;
  static void out_map() = delete;

  static SOFTFUSE_DEVICE int blocks_ahead(const Work& /*work*/) { return 2; }

  static SOFTFUSE_DEVICE constexpr int box_columns(int /*columns*/) {
    return kPanelRowBytes / sizeof(typename Kv::Unit);
  }

  static SOFTFUSE_DEVICE int first_key_of(Range block) {
    return block.end - kBlockKeys + (-block.end & (kSpanKeys - 1));
  }
};

// This much of Q stays in registers, which spares shared memory's room and its bandwidth. Those
// columns pass through the stage of queries first, and the others then stay in it.
inline constexpr int kHeldColumns = 256;

// Of a block's keys. Warps 0 and 1 each load one.
inline constexpr int kHalves = 2;

inline constexpr int kValueWarps = kValueParts * ptx::kWarpgroupWarps;

// A warpgroup's threads that hold the same rows.
inline constexpr int kQuads = ptx::kWarpgroupThreads / 4;

struct RowStates {
  SOFTFUSE_DEVICE SoftmaxState state(int row) const { return of_row[row]; }

  SoftmaxState of_row[tile::kThreadRows];
};

}  // namespace softfuse::sm90::mla

namespace softfuse::sm90 {

//   pipeline   filled by                        released by
//   queries    warp 2                           the score warps
//   keys       warps 0 and 1                    the value warps, which come after the score warps
//
// FP8 keys land on mbarriers of their own, and it is the value warps that fill their stages.
template <class Kv, class Input, int kVariant>
struct SharedStorage<mla::Config<Kv, Input, kVariant>> {
  using Config = mla::Config<Kv, Input, kVariant>;

  SOFTFUSE_DEVICE void init_barriers() {
    scheduler.init(1, ptx::kWarpgroupWarps + mla::kValueWarps + Config::kWarps);
    query_pipeline.init(ptx::kWarpgroupWarps);
    key_pipeline.init(mla::kValueWarps, Kv::kIsNarrow ? mla::kValueWarps : mla::kHalves);
    for (ptx::Mbarrier& barrier : has_probs) barrier.init(ptx::kWarpgroupWarps);
    kv.init_barriers();
    ptx::fence_mbarrier_init();
  }

  tile::SharedTile<typename Config::Element, ptx::kWgmmaRows, mla::kDim - mla::kHeldColumns>
      queries;
  mla::KeyStages<typename Config::Element> keys;
  typename Config::template Storage<Config> kv;
  // For the sums so far, where a row's reference has moved. They come with each P.
  float2 factors[mla::kRotaryStages][mla::kQuads];
  mla::RowStates states[kWorkStages][mla::kQuads];  // They come with a tile's last P.
  tile::Scheduler<WorkTileWithSinks, kWorkStages, /*kSpansCluster=*/false> scheduler;

  tile::Pipeline<1> query_pipeline;
  mla::KeyPipeline key_pipeline;
  ptx::Mbarrier has_probs[mla::kRotaryStages];
};

}  // namespace softfuse::sm90
