// Brings blocks of keys into their stages. Whole spans come through TMA, and others are gathered.
#pragma once

#include "arch/sm90/attention_mla/key_rows.cuh"

namespace softfuse::sm90::mla {

// One warp's half of each block.
template <class Config>
class Loader {
 public:
  SOFTFUSE_DEVICE Loader(const ForwardParams& params, SharedStorage<Config>& shared, int half)
      : params_(params), shared_(shared), first_row_(half * kOwnKeys) {
    if (params.pages_take_boxes) ptx::prefetch_tensormap(params.keys);
  }

  // A tile's blocks come last first.
  SOFTFUSE_DEVICE void load(const WorkTile& work) {
    const TileKeys tile(work);
    const ptx::Reuse reuse = work.key_reuse;
    const int blocks = ptx::uniform(work.blocks.count);
    const int requesting_block = first_row_ == 0 ? min(Config::blocks_ahead(work), blocks) - 1 : -1;
#pragma unroll 1
    for (int block = blocks - 1; block >= 0; --block, ring_.advance()) {
      if (block == requesting_block) shared_.scheduler.request_by_warp();
      load_block(
          KeyRows::find<Config>(params_.problem.pages, tile, block, first_row_, work.has_bad_page),
          reuse);
    }
  }

 private:
  using Unit = typename Config::Unit;
  static constexpr bool kIsNarrow = Config::kIsNarrow;
  static constexpr bool kIsScaled = Config::kHasTokenScales;
  static constexpr int kPanelColumns = kPanelRowBytes / sizeof(Unit);
  static constexpr int kSpans = kOwnKeys / kSpanKeys;

  SOFTFUSE_DEVICE void load_block(const KeyRows& rows, ptx::Reuse reuse) const {
    if (!kIsScaled && params_.pages_take_boxes && rows.has_whole_spans())
      return load_boxes(rows, reuse);
    if (!kIsScaled && !params_.pages_are_vectorized) return gather_elements(rows);
    // Without a test for each copy, the warp keeps up with the GEMMs.
    rows.are_all_live() && params_.problem.dim == kDim ? gather<true>(rows) : gather<false>(rows);
  }

  // Calls `use(a panel's address, its first column)`.
  SOFTFUSE_DEVICE void for_each_panel(int slice, auto use) const {
#pragma unroll
    for (int group = 0; group < groups_of(slice); ++group) {
      const Range columns = columns_of(slice, group);
      const uint32_t first = kIsNarrow ? shared_.keys.narrow_address(ring_, slice, group)
                                       : shared_.keys.address(ring_, slice, group);
#pragma unroll
      for (int panel = 0; panel * kPanelColumns < columns.size(); ++panel)
        use(first + panel * kPanelBytes, columns.begin + panel * kPanelColumns);
    }
  }

  SOFTFUSE_DEVICE StageVecs vecs_of(uint32_t panel, bool is_narrow = kIsNarrow) const {
    const int row = first_row_ + row_in_step();
    return is_narrow ? StageVecs::plain(panel, row, own_byte())
                     : StageVecs::swizzled(panel, row, own_byte());
  }

  // Returns the mbarrier that must count the slice's copies, and then one arrival.
  SOFTFUSE_DEVICE ptx::Mbarrier& acquire(int slice) const {
    ptx::Mbarrier& full_barrier = shared_.key_pipeline.acquire(ring_[slice]);
    if constexpr (kIsNarrow) return shared_.kv.landed[ring_[slice].index];
    return full_barrier;
  }

  SOFTFUSE_DEVICE void load_boxes(const KeyRows& rows, ptx::Reuse reuse) const {
    KeyPlace spans[kSpans];
#pragma unroll
    for (int span = 0; span < kSpans; ++span) spans[span] = rows.place_of(span * kSpanKeys);
    const int kv_head = ptx::uniform(rows.kv_head());
    const uint64_t policy =
        ptx::cache_policy(static_cast<ptx::Reuse>(ptx::uniform(static_cast<int>(reuse))));
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice) {
      ptx::Mbarrier& barrier = acquire(slice);
      if (ptx::elect_one()) {
        const int panels = groups_of(slice) * ceil_div(columns_of(slice, 0).size(), kPanelColumns);
        barrier.arrive_expect_tx(panels * kOwnKeys * kPanelRowBytes);
        for_each_panel(slice, [&](uint32_t panel, int column) {
#pragma unroll
          for (int span = 0; span < kSpans; ++span) {
            ptx::tma_load(params_.keys, {{column, spans[span].slot, kv_head, spans[span].page, 0}},
                          panel + (first_row_ + span * kSpanKeys) * kPanelRowBytes, barrier,
                          policy);
          }
        });
      }
      __syncwarp();
    }
  }

  template <bool kIsWhole>
  SOFTFUSE_DEVICE void gather(const KeyRows& rows) const {
    const AttentionProblem& problem = params_.problem;
    const int row_bytes = (kIsWhole || kIsScaled ? kDim : problem.dim) * sizeof(Unit);
    KeyRows::Sources sources = rows.sources_in(problem.k);
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice) {
      // DeepSeek's rotary columns have 16 bits.
      const bool is_apart = kIsScaled && slice == kRotary;
      if (is_apart) sources = rows.sources_in(problem.scaled_keys.rope);
      ptx::Mbarrier& barrier = acquire(slice);
      for_each_panel(slice, [&](uint32_t panel, int column) {
        rows.gather<kIsWhole>(vecs_of(panel, kIsNarrow && !is_apart), sources,
                              is_apart ? 0 : column * sizeof(Unit), row_bytes);
      });
      if constexpr (kIsScaled) {
        if (!is_apart) gather_scales(rows, slice);
      }
      barrier.cp_async_arrive();
      barrier.arrive_by_warp();
    }
  }

  SOFTFUSE_DEVICE void gather_scales(const KeyRows& rows, int slice) const {
#pragma unroll
    for (int group = 0; group < groups_of(slice); ++group) {
      ptx::cp_async_part<sizeof(float)>(
          ptx::shared_address(
              &shared_.kv.scales[ring_[slice].index][group][first_row_ + ptx::lane()]),
          params_.problem.scaled_keys.scales.at(rows.place(), rows.kv_head(),
                                                columns_of(slice, group).begin),
          rows.is_live());
    }
  }

  SOFTFUSE_DEVICE void gather_elements(const KeyRows& rows) const {
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice) {
      ptx::Mbarrier& barrier = acquire(slice);
      for_each_panel(slice, [&](uint32_t panel, int column) {
        rows.gather_elements<Unit>(vecs_of(panel), params_.problem.k, column, params_.problem.dim);
      });
      ptx::fence_proxy_async();
      barrier.arrive_by_warp();
    }
  }

  const ForwardParams& params_;
  SharedStorage<Config>& shared_;
  int first_row_;
  KeyRing ring_;
};

}  // namespace softfuse::sm90::mla
