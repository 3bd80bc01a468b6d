// An 8-bit kernel's constants, and the shared memory through which its warps talk.
#pragma once

#include "arch/sm90/attention/work_tile.cuh"
#include "arch/sm90/attention_8bit/exchange.cuh"
#include "arch/sm90/attention_8bit/params.h"
#include "arch/sm90/attention_8bit/turns.cuh"
#include "arch/sm90/tile/scheduler.cuh"
#include "arch/sm90/tile/store.cuh"

namespace softfuse::sm90::eight_bit {

// `Kv` is the source in copy.cuh or in pages.cuh. `Input` is the result's type, and `Stored` q's.
template <class Kv, class Input_, class Stored_, int kVariant, Scores kScores_>
struct Config : Kv, StoresByTma {
  using Input = Input_;
  using Stored = Stored_;
  static constexpr bool kIsInt8 = sizeof(Stored) == 2;  // Of Q K^T
  static constexpr Shape kShape = kVariants[kVariant].shape;
  static constexpr Scores kScores = kScores_;
  static constexpr bool kLists = has_lists(kScores);
  static constexpr bool kLoadsValues = !kShape.is_mla();

  static constexpr int kConsumers = kShape.consumers;
  static constexpr int kRowGroups = kShape.row_groups();
  static constexpr int kOwnColumns = kShape.dim_v / kShape.value_parts();
  static constexpr int kBlockKeys = kShape.block_keys();
  static constexpr int kBlockParts = 1;
  static constexpr int kWorkStages = sm90::kWorkStages;
  static constexpr bool kSkipsEmptyColumns = false;
  static constexpr bool kPrefetchesQueries = false;
  static constexpr int kThreads = (1 + kConsumers) * ptx::kWarpgroupThreads;
  static constexpr int kProducerRegisters = kConsumers == 2 ? 40 : 32;
  static constexpr int kConsumerRegisters = kConsumers == 2 ? 232 : 160;

  using Staging = tile::TmaStaging<Input, kShape.staged_columns>;

  // The next tile is fetched when this many blocks are left to load.
  static SOFTFUSE_DEVICE int blocks_ahead(const Work& work) {
    return work.blocks.is_listed<kLists>() ? 4 : 2;
  }

  static SOFTFUSE_DEVICE int first_key_of(Range block) { return block.begin & -kBlockKeys; }
};

// An operand of wgmma, which takes 32 bytes of each row at a time.
template <int kRows, int kWidth>
struct alignas(kSwizzleAtomBytes) ByteTile {
  static SOFTFUSE_DEVICE constexpr int offset(int row, int byte) {
    return operand_offset(kRows, kWidth, row, byte);
  }

  SOFTFUSE_DEVICE uint32_t address() const { return ptx::shared_address(bytes); }

  struct Described {
    SOFTFUSE_DEVICE Described from(int row, int byte) const { return {origin + offset(row, byte)}; }
    SOFTFUSE_DEVICE ptx::MatrixDescriptor columns_from(int byte) const {
      return from(0, byte).origin;
    }

    ptx::MatrixDescriptor origin;
  };

  SOFTFUSE_DEVICE Described operand() const {
    return {is_swizzled(kWidth) ? ptx::MatrixDescriptor(address(), kRows * kPanelRowBytes)
                                : ptx::MatrixDescriptor::of_plain(address(), offset(8, 0))};
  }

  std::byte bytes[kRows * kWidth];
};

// The source fills the pipelines of keys and values, and the consumers write their own queries.
template <class Config>
struct SharedStorage {
  static constexpr Shape kShape = Config::kShape;
  static constexpr int kConsumerWarps = Config::kConsumers * ptx::kWarpgroupWarps;
  using Kv = typename Config::template Storage<Config>;

  SOFTFUSE_DEVICE void init_barriers() {
    scheduler.init(1, kConsumerWarps + Config::kWarps);
    key_pipeline.init(kConsumerWarps / kShape.value_parts() + Kv::kKeyReaders);
    value_pipeline.init(kConsumerWarps, Config::kValueFillers);
    kv.init_barriers();
    if constexpr (kShape.is_mla()) {
      exchange[0].init();
    } else {
      turns.init();
    }
    ptx::fence_mbarrier_init();
  }

  ByteTile<ptx::kWgmmaRows, kShape.dim> queries[Config::kRowGroups];
  typename Kv::KeyTile keys[kShape.key_stages];
  typename Kv::ValueTile values[kShape.value_stages];  // V^T
  // MLA has no room for these, and its results leave through the queries' tile.
  std::array<typename Config::Staging, kShape.is_mla() ? 0 : kConsumerWarps> staging;
  Kv kv;
  tile::Scheduler<WorkTile, kWorkStages, /*kSpansCluster=*/false> scheduler;
  tile::Pipeline<kShape.key_stages> key_pipeline;
  tile::Pipeline<kShape.value_stages> value_pipeline;
  Turns<kConsumerWarps> turns;
  std::array<Exchange<Config::kBlockKeys>, kShape.is_mla() ? 1 : 0> exchange;
};

}  // namespace softfuse::sm90::eight_bit
