// How the producer's warps bring the queries and the keys, which are the values too.
#pragma once

#include "arch/sm90/attention/producer.cuh"
#include "arch/sm90/attention_mla/loader.cuh"

namespace softfuse::sm90::mla {

// First the columns that go on to registers, and then those that stay.
template <class Config>
SOFTFUSE_DEVICE void load_queries(Producer<Config>& producer, const WorkTile& work) {
  auto& [params, shared, states] = producer;
  constexpr int kPanelColumns = Config::QueryTile::kPanelColumns;
  const tile::RowRun run = work.query_run(params.problem.batch, ptx::kWgmmaRows);
#pragma unroll 1
  for (int first = 0; first <= kHeldColumns; first += kHeldColumns, states.queries.advance()) {
    ptx::Mbarrier& full_barrier = shared.query_pipeline.acquire(states.queries);
    if (ptx::elect_one()) {
      const int panels = (first == 0 ? kHeldColumns : kDim - kHeldColumns) / kPanelColumns;
      full_barrier.arrive_expect_tx(panels * Config::QueryTile::kPanelBytes);
      for (int panel = 0; panel < panels; ++panel) {
        ptx::tma_load(work.query_map(params), run.origin(first + panel * kPanelColumns),
                      shared.queries.panel_address(panel, 0), full_barrier,
                      ptx::cache_policy(ptx::Reuse::kOnce));
      }
    }
    __syncwarp();
  }
}

// Warp 2 loads the queries, and warps 0 and 1 each half of the keys.
struct Pages : KvSource, PagedKv {
  using Unit = uint16_t;
  static constexpr bool kIsNarrow = false;
  static constexpr bool kHasTokenScales = false;

  static SOFTFUSE_DEVICE void produce(auto producer) {
    producer.for_each_tile([&](const WorkTile& work) { load_queries(producer, work); });
  }

  template <class Config>
  static SOFTFUSE_DEVICE void supply(const ForwardParams& params, SharedStorage<Config>& shared,
                                     int warp) {
    Loader<Config> loader(params, shared, warp);
    shared.scheduler.for_each_work([&](const WorkTile& work) { loader.load(work); });
    ptx::cp_async_wait_all();
  }
};

struct NarrowPages : Pages {
  using Unit = uint8_t;
  static constexpr bool kIsNarrow = true;

  template <class Config>
  struct Storage {
    SOFTFUSE_DEVICE void init_barriers() {
      for (ptx::Mbarrier& barrier : landed) barrier.init(kHalves);
    }

    ptx::Mbarrier landed[kLatentStages + kRotaryStages];
  };
};

// As in the fused kernel, both the rows and the queries become float16.
struct Fp8Pages : NarrowPages {
  template <class Input>
  using Operand = Float16;
  static constexpr bool kWidens = true;
  static constexpr int kKvBytes = 1;
  static constexpr bool kHasScales = true;
};

// DeepSeek's cache: FP8 latents with a scale for each group, and 16-bit rotary columns. Its rows
// reach the GEMMs in the queries' type.
struct ScaledPages : NarrowPages {
  static constexpr bool kHasTokenScales = true;

  template <class Config>
  struct Storage : NarrowPages::Storage<Config> {
    float scales[kLatentStages][kSliceGroups][kBlockKeys];
  };
};

}  // namespace softfuse::sm90::mla
