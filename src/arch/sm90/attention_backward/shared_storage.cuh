// The fused backward kernel's constants, and the shared memory through which its warps talk.
//
//   pipeline    filled by                   released by
//   work        the scheduler               every other warp
//   keys        the producer                the consumer warps
//   queries     the producer                the consumer warps
//   dS          the consumer warps          filling the other stage
//   bias        the producer                one consumer warpgroup
//   dQ          one consumer warpgroup      its dQ writer
//   channels    the same warp of the other CTA of a pair
#pragma once

#include "arch/sm90/attention_backward/params.h"
#include "arch/sm90/tile/channel.cuh"
#include "arch/sm90/tile/scheduler.cuh"
#include "arch/sm90/tile/store.cuh"

namespace softfuse::backward::fused {

inline constexpr int kConsumers = 2;
inline constexpr int kConsumerWarps = kConsumers * ptx::kWarpgroupWarps;

template <class Input_, int kVariant, cuda::Scores kScores_>
struct Config {
  using Input = Input_;
  static constexpr Shape kShape = kVariants[kVariant].shape.for_scores(kScores_);
  static constexpr cuda::Scores kScores = kScores_;
  static constexpr bool kLists = has_lists(kScores);
  static constexpr bool kStagesBias = kShape.bias_stages > 0;
  static constexpr int kQueries = kShape.block_queries;
  static constexpr int kDqTiles = kShape.dq_tiles();
  static constexpr int kPanels = kShape.panels();
  static constexpr bool kHasHalfPanel = kShape.dim % kDqTileSide != 0;
  static constexpr bool kIsPair = kShape.cluster_size == 2;
  // Whether the registers hold two results at once, beside dK and dV.
  static constexpr bool kHoldsTwoResults = kDqTiles == kConsumers;
  static constexpr int kConsumerRegisters = kHoldsTwoResults || kIsPair ? 232 : 240;
  static constexpr int kProducerRegisters = 504 - kConsumers * kConsumerRegisters;

  static SOFTFUSE_DEVICE bool tiles_store_dq(const Params& params) {
    return !kLists && params.sums.tiles_store_dq;
  }

  // Of such a tile, only the first half of each warp's part is sent.
  static SOFTFUSE_DEVICE bool is_half_used(int dq_tile) {
    return kHasHalfPanel && dq_tile % kPanels == kPanels - 1;
  }

  // Warpgroups take a step's dQ tiles in turn.
  static SOFTFUSE_DEVICE int first_dq_tile(int consumer, int step) {
    return (consumer + step * kDqTiles) & 1;
  }
  static SOFTFUSE_DEVICE int last_dq_tile(int consumer, int step) {
    return kDqTiles - 1 - ((kDqTiles - 1 - first_dq_tile(consumer, step)) & 1);
  }
};

// One side's operands: k and v, or q and dO. Each CTA of a pair has one of them.
template <class Config, int kRows, bool kIsPair = Config::kIsPair>
struct Tiles {
  tile::SharedTile<typename Config::Input, kRows, Config::kShape.dim> first;
  tile::SharedTile<typename Config::Input, kRows, Config::kShape.dim_v> second;
};
template <class Config, int kRows>
struct Tiles<Config, kRows, true> {
  tile::SharedTile<typename Config::Input, kRows, Config::kShape.dim> first;
};

template <class Config>
struct SharedStorage {
  using Input = typename Config::Input;
  static constexpr Shape kShape = Config::kShape;

  // A warp's rows of a dQ tile.
  using WarpDqTile = uint4[kDqTileSide / 8][ptx::kWarpThreads];

  SOFTFUSE_DEVICE void init_barriers() {
    scheduler.init(kShape.cluster_size, kConsumerWarps + 1 + kConsumers);
    key_pipeline.init(kConsumerWarps);
    query_pipeline.init(kConsumerWarps);
    ds_pipeline.init(kConsumerWarps, kConsumerWarps);
    for (auto& pipeline : dq_pipelines) pipeline.init(1, ptx::kWarpgroupWarps);
    for (auto& channel : channels) channel.init();
    if constexpr (Config::kStagesBias) {
      for (auto& pipeline : bias_pipelines) pipeline.init(ptx::kWarpgroupWarps);
    }
    ptx::fence_mbarrier_init();
  }

  Tiles<Config, kTileKeys> keys[kShape.key_stages];
  Tiles<Config, Config::kQueries> stages[kShape.stages];
  // dS, with a row for each key. At the end of a tile, dK and dV leave through the free stage.
  tile::SharedTile<Input, kTileKeys, Config::kQueries> ds[2];
  // A row for each query, and a panel for each consumer.
  std::array<tile::SharedTile<uint16_t, Config::kQueries, kTileKeys>, kShape.bias_stages> bias;
  // An empty array before them takes a byte, and copies need whole lines to be fast.
  alignas(128) WarpDqTile dq_tiles[kShape.dq_stages][kConsumerWarps];
  std::array<tile::Channel<sizeof(float) * Config::kQueries / 2>,
             Config::kIsPair ? kConsumerWarps : 0>
      channels;
  alignas(16) float2 stats[kShape.stages][2][Config::kQueries / 2];

  tile::Scheduler<Work, kWorkStages> scheduler;
  tile::Pipeline<kShape.key_stages> key_pipeline;
  tile::Pipeline<kShape.stages> query_pipeline;
  tile::Pipeline<2> ds_pipeline;
  tile::Pipeline<kShape.dq_stages> dq_pipelines[kConsumers];
  std::array<tile::Pipeline<max(kShape.bias_stages, 1)>, Config::kStagesBias ? kConsumers : 0>
      bias_pipelines;
};

// Steps keep what they need of their work in uniform registers, since shared memory is slow.
SOFTFUSE_DEVICE Range uniform(Range blocks) {
  return {ptx::uniform(blocks.begin), ptx::uniform(blocks.end)};
}

struct Step {
  int index;
  int block;
  int head;
  bool is_partial;
  bool opens_block;
  int queries_end;  // Only with `kLists`
};

// Calls `take(step)` for each step of a tile. A listed block's entry is loaded a block ahead.
template <class Config>
SOFTFUSE_DEVICE void for_each_step(const Work& work, auto take) {
  const int steps = ptx::uniform(work.steps());
  int block = ptx::uniform(work.blocks[0]);
  const int heads = ptx::uniform(work.heads);
  const int first_head = ptx::uniform(work.first_other_head);
  const Range full = uniform(work.blocks.full);
  const int queries = Config::kLists ? ptx::uniform(work.view.keys.size()) : 0;
  const auto* const list = reinterpret_cast<const ListedBlock*>(
      Config::kLists ? __shfl_sync(ptx::kAllLanes, reinterpret_cast<uintptr_t>(work.blocks.list), 0)
                     : 0);
  ListedBlock entry{{}, 0, {0, true}};
  ListedBlock ahead = list != nullptr && steps > 0 ? list[block] : entry;
  int head = 0;
#pragma unroll 1
  for (int step = 0; step < steps; ++step) {
    if (list != nullptr && head == 0) {
      entry = ahead;
      if (step + heads < steps) ahead = list[block + 1];
    }
    const bool is_partial = !full.contains(block) &&
                            (!Config::kLists || __any_sync(ptx::kAllLanes, entry.visit.is_partial));
    take(Step{step, block, first_head + head + static_cast<int>(entry.visit.head), is_partial,
              head == 0, list != nullptr ? entry.rows.end : queries - block * Config::kQueries});
    if (++head == heads) {
      head = 0;
      work.blocks.advance(block);
    }
  }
}

}  // namespace softfuse::backward::fused
