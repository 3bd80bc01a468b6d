// A forward kernel's constants, and the shared memory through which its warpgroups talk.
#pragma once

#include "attention/sm90/config.h"
#include "attention/work.h"
#include "cuda/tile/ring.cuh"
#include "cuda/tile/shared_tile.cuh"
#include "cuda/tile/store.cuh"

namespace softfuse::sm90 {

template <class Element_, int kShapeIndex, Scores kScores_>
struct ForwardConfig {
  using Element = Element_;
  static constexpr ForwardShape kShape = kForwardShapes[kShapeIndex];
  static constexpr Scores kScores = kScores_;

  static constexpr int kConsumers = kShape.consumers;
  static constexpr int kBlockKeys = kShape.block_keys;
  static constexpr int kThreads = (1 + kConsumers) * hw::kWarpgroupThreads;
  static constexpr int kProducerRegisters = kConsumers == 2 ? 40 : 32;
  static constexpr int kConsumerRegisters = kConsumers == 2 ? 232 : 160;
  static_assert(kProducerRegisters + kConsumers * kConsumerRegisters <=
                    65536 / kThreads / 8 * 8 * (1 + kConsumers),
                "asking for more registers than the block was given deadlocks");

  using QueryTile = tile::SharedTile<Element, hw::kMmaRows, kShape.dim>;
  using KeyTile = tile::SharedTile<Element, kBlockKeys, kShape.dim>;
  using ValueTile = tile::SharedTile<Element, kBlockKeys, kShape.dim_v>;
  using Staging = tile::Staging<Element, kShape.staged_columns>;

  // A tile's work is read until its rows are stored, by when the next two may have been announced.
  static constexpr int kWorkSlots = 4;
};

// Work, with what the scheduler has time to compute and the others have not.
struct Assignment : Work {
  int kv_head;
  int missing_rows;  // Before the first query of a short tile
};

// The scheduler fills the work ring when the loader wants work, and the loader fills the others.
// Every consumer warp releases work, keys and values; each warpgroup has its own ring of queries.
template <class Config>
struct SharedStorage {
  static constexpr ForwardShape kShape = Config::kShape;

  SOFTFUSE_DEVICE void init_barriers() {
    constexpr int kConsumerWarps = Config::kConsumers * hw::kWarpgroupWarps;
    work_ring.init(kConsumerWarps + 1);
    wants_work.init(1);
    key_ring.init(kConsumerWarps);
    value_ring.init(kConsumerWarps);
    for (auto& ring : query_rings) ring.init(hw::kWarpgroupWarps);
    hw::publish_barriers();
  }

  typename Config::QueryTile queries[Config::kConsumers][kShape.query_stages];
  typename Config::KeyTile keys[kShape.key_stages];
  typename Config::ValueTile values[kShape.value_stages];
  typename Config::Staging staging[Config::kConsumers * hw::kWarpgroupWarps];
  Assignment work[Config::kWorkSlots];

  tile::Ring<kShape.query_stages> query_rings[Config::kConsumers];
  tile::Ring<kShape.key_stages> key_ring;
  tile::Ring<kShape.value_stages> value_ring;
  tile::Ring<Config::kWorkSlots> work_ring;
  hw::Barrier wants_work;
};

// Where one party stands in each ring.
template <class Config>
struct Cursors {
  tile::Cursor<Config::kShape.query_stages> queries;
  tile::Cursor<Config::kShape.key_stages> keys;
  tile::Cursor<Config::kShape.value_stages> values;
  tile::Cursor<Config::kWorkSlots> work;
};

}  // namespace softfuse::sm90
