// A forward kernel's constants, and the shared memory through which its warpgroups talk.
#pragma once

#include "attention/sm90/config.h"
#include "attention/work.h"
#include "cuda/tile/gather.cuh"
#include "cuda/tile/ring.cuh"
#include "cuda/tile/shared_tile.cuh"
#include "cuda/tile/store.cuh"

namespace softfuse::sm90 {

template <class Element_, Source kSource_, int kShapeIndex, Scores kScores_>
struct ForwardConfig {
  using Element = Element_;
  static constexpr Source kSource = kSource_;
  static constexpr bool kIsPaged = kSource != Source::kTensor;
  static constexpr ForwardShape kShape = shapes_for(kSource)[kShapeIndex];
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
  int missing_rows;  // Before the first query of a short tile
  bool has_prefill_shape;
  bool resumes;      // Its partial rows hold the sums over earlier keys.
  float key_scale;   // For FP8 pages
  float out_factor;  // For any pages
};

template <class Config, int kRuns = Config::kShape.fp8_runs>
struct NarrowRuns {
  tile::NarrowRun<Config::kShape.dim> keys[kRuns];
  tile::NarrowRun<Config::kShape.dim_v> values[kRuns];
};
template <class Config>
struct NarrowRuns<Config, 0> {};

// The scheduler fills the work ring when whoever brings the keys wants work. The loader fills the
// rings of queries, one for each warpgroup; it or the gatherers fill those of keys and values.
// Every consumer warp releases keys and values, and every warp but the scheduler releases work.
template <class Config>
struct SharedStorage {
  static constexpr ForwardShape kShape = Config::kShape;

  SOFTFUSE_DEVICE void init_barriers() {
    constexpr int kConsumerWarps = Config::kConsumers * hw::kWarpgroupWarps;
    work_ring.init(kConsumerWarps + (Config::kIsPaged ? 3 : 1));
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
  NarrowRuns<Config> narrow;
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
