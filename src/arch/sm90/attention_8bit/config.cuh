// An 8-bit kernel's constants, and the shared memory through which its warps talk.
#pragma once

#include "arch/sm90/attention/work_tile.cuh"
#include "arch/sm90/attention_8bit/params.h"
#include "arch/sm90/tile/scheduler.cuh"
#include "arch/sm90/tile/store.cuh"

namespace softfuse::sm90::eight_bit {

// `Input` is the result's type, and `Stored` that of q.
template <class Input_, class Stored_, int kVariant, Scores kScores_>
struct Config : TensorKv, StoresByTma {
  using Input = Input_;
  using Stored = Stored_;
  static constexpr bool kIsInt8 = sizeof(Stored) == 2;  // Of Q K^T
  static constexpr Shape kShape = kVariants[kVariant].shape;
  static constexpr Scores kScores = kScores_;
  static constexpr bool kLists = has_lists(kScores);

  static constexpr int kConsumers = kShape.consumers;
  static constexpr int kRowGroups = kConsumers;
  static constexpr int kOwnColumns = kShape.dim_v;
  static constexpr int kBlockKeys = eight_bit::kBlockKeys;
  static constexpr int kBlockParts = 1;
  static constexpr int kWorkStages = sm90::kWorkStages;
  static constexpr bool kSkipsEmptyColumns = false;
  static constexpr bool kPrefetchesQueries = false;
  static constexpr int kThreads = (1 + kConsumers) * ptx::kWarpgroupThreads;
  static constexpr int kProducerRegisters = kConsumers == 2 ? 40 : 32;
  static constexpr int kConsumerRegisters = kConsumers == 2 ? 232 : 160;

  using Staging = tile::TmaStaging<Input, kShape.staged_columns>;

  static SOFTFUSE_DEVICE int first_key_of(Range block) { return block.begin & -kBlockKeys; }
};

// An operand of wgmma, which takes 32 bytes of each row at a time.
template <int kRows, int kWidth>
struct alignas(kSwizzleAtomBytes) ByteTile {
  static SOFTFUSE_DEVICE constexpr int offset(int row, int byte) {
    return operand_offset(kRows, kWidth, row, byte);
  }

  SOFTFUSE_DEVICE ptx::MatrixDescriptor operand() const {
    const uint32_t address = ptx::shared_address(bytes);
    return is_swizzled(kWidth) ? ptx::MatrixDescriptor(address, kRows * kPanelRowBytes)
                               : ptx::MatrixDescriptor::of_plain(address, offset(8, 0));
  }

  std::byte bytes[kRows * kWidth];
};

template <int kRows, int kWidth>
struct ScaledTile : ByteTile<kRows, kWidth> {
  static constexpr int kLoadedBytes = block_bytes(kRows * kWidth / kBlockKeys);

  float scale;
};

// The producer fills the pipelines of keys and values, and each consumer its own queries.
template <class Config>
struct SharedStorage {
  static constexpr Shape kShape = Config::kShape;
  static constexpr int kConsumerWarps = Config::kConsumers * ptx::kWarpgroupWarps;

  SOFTFUSE_DEVICE void init_barriers() {
    scheduler.init(1, kConsumerWarps + 1);
    key_pipeline.init(kConsumerWarps);
    value_pipeline.init(kConsumerWarps);
    ptx::fence_mbarrier_init();
  }

  typename Config::Staging staging[kConsumerWarps];
  ByteTile<ptx::kWgmmaRows, kShape.dim> queries[Config::kConsumers];
  ScaledTile<kBlockKeys, kShape.dim> keys[kShape.key_stages];
  ScaledTile<kShape.dim_v, kBlockKeys> values[kShape.value_stages];
  tile::Scheduler<WorkTile, kWorkStages, /*kSpansCluster=*/false> scheduler;
  tile::Pipeline<kShape.key_stages> key_pipeline;
  tile::Pipeline<kShape.value_stages> value_pipeline;
};

}  // namespace softfuse::sm90::eight_bit
