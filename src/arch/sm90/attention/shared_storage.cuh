// The shared memory through which a forward kernel's warpgroups talk.
#pragma once

#include <array>

#include "arch/sm90/attention/config.cuh"
#include "arch/sm90/tile/gather.cuh"
#include "arch/sm90/tile/pipeline.cuh"

namespace softfuse::sm90 {

// What a page loader has looked up. Its registers are too few to hold them.
union Places {
  KeyPlace spans[hw::kWarpThreads];
  tile::RowList rows;
};

// FP8 keys and values, between the loader and the wideners.
template <class Config, int kStages = Config::kShape.fp8_stages>
struct NarrowQueues {
  static constexpr ForwardShape kShape = Config::kShape;

  SOFTFUSE_DEVICE void init_barriers() {
    for (auto& ring : rings) ring.init(1);
  }

  tile::NarrowTile<kShape.fp8_keys, kShape.dim> keys[kStages];
  tile::NarrowTile<kShape.fp8_keys, kShape.dim_v> values[kStages];
  tile::Ring<kStages> rings[2];
};
template <class Config>
struct NarrowQueues<Config, 0> {
  SOFTFUSE_DEVICE void init_barriers() {}
};

// The scheduler fills the work ring when whoever brings the keys wants work. The loader fills the
// rings of queries, one for each 64 rows; it, the page loaders or the converters fill those of
// keys and values. Every consumer warp releases keys and values, and every warp that has a role,
// but the scheduler, releases work.
template <class Config>
struct SharedStorage {
  static constexpr ForwardShape kShape = Config::kShape;
  static constexpr int kConsumerWarps = Config::kConsumers * hw::kWarpgroupWarps;

  SOFTFUSE_DEVICE void init_barriers() {
    work_ring.init(kConsumerWarps + (Config::kIsPaged || Config::kIsTf32 ? 3 : 1));
    wants_work.init(1);
    key_ring.init(kConsumerWarps);
    value_ring.init(kConsumerWarps, Config::kIsTf32 ? kTransposers : 1);
    if constexpr (Config::kIsTf32) {
      for (hw::Barrier& barrier : values_landed) barrier.init(1);
    }
    for (auto& ring : query_rings) ring.init(kShape.value_parts * hw::kWarpgroupWarps);
    narrow.init_barriers();
    hw::publish_barriers();
  }

  SOFTFUSE_DEVICE void announce(tile::Cursor<Config::kWorkSlots> place) {
    work_ring.filled(place).arrive();
  }

  // By a whole warp of the producers.
  template <class Use>
  SOFTFUSE_DEVICE void for_each_tile(Use use) {
    for (uint32_t tiles = 0;; ++tiles) {
      const auto place = tile::Cursor<Config::kWorkSlots>::after(tiles);
      work_ring.wait(place);
      if (hw::uniform(work[place.slot].is_end())) return;
      use(work[place.slot]);
      __syncwarp();
      work_ring.release(place);
      __syncwarp();
    }
  }

  typename Config::QueryTile queries[Config::kRowGroups][kShape.query_stages];
  typename Config::KeyTile keys[kShape.key_stages];
  typename Config::ValueTile values[kShape.value_stages];
  std::array<typename Config::Staging, Config::kStagesInQuerySlot ? 0 : kConsumerWarps> staging;
  NarrowQueues<Config> narrow;
  Places places[2];
  AssignmentWithSinks work[Config::kWorkSlots];

  tile::Ring<kShape.query_stages> query_rings[Config::kRowGroups];
  tile::Ring<kShape.key_stages> key_ring;
  tile::Ring<kShape.value_stages> value_ring;
  tile::Ring<Config::kWorkSlots> work_ring;
  hw::Barrier wants_work;
  hw::Barrier values_landed[kShape.value_stages];  // For the transposers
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
