// A warp's walk through the pages under each tile, which it copies to shared memory chunk by chunk.
//
// Blocks are laid out so that each span, a run of 16 rows, holds keys from a multiple of 16. Where
// the page size is a multiple too, a span is one TMA box, and where it is a multiple of 8, two. A
// span with both live and dead rows cannot be, so the lanes gather the run of 32 rows around it,
// with zeros for the dead ones. With other page sizes they gather every row.
#pragma once

#include "arch/sm90/attention/shared_storage.cuh"
#include "arch/sm90/attention/sources/page_rows.cuh"
#include "arch/sm90/tile/gather.cuh"

namespace softfuse::sm90 {

// What a page producer has looked up. Its registers are too few to hold them.
union Places {
  KeyPlace boxes[kSpanKeys / kSmallBoxKeys][ptx::kWarpThreads];  // By their place in a span
  tile::RowList rows;
};

template <class Config, class Chunk>
class PageWalk : public PageRows<Config, Chunk::kRowCount> {
 public:
  SOFTFUSE_DEVICE PageWalk(const ForwardParams& params, Places& places, bool for_keys)
      : Base(params, for_keys), places_(places) {}

  // Chunks come in order. The usual lookups come before the wait for the chunk's pipeline stage.
  // The first way needs `pages_take_offsets`.
  SOFTFUSE_DEVICE void start_listed_copy(const WorkTile& work, unsigned index, Chunk& chunk,
                                         const tile::ProducerPlace& stage) {
    work_ = &work;
    const bool are_all_live = take_rows(index);
    gather_chunk(chunk, stage.acquire(), are_all_live);
  }

  SOFTFUSE_DEVICE void start_copy(const WorkTile& work, unsigned index, Chunk& chunk,
                                  const tile::ProducerPlace& stage) {
    work_ = &work;
    const int first_lane = index % kWarpChunks * kSpans;
    if (first_lane == 0 && params_.pages_take_boxes) take_spans(index);

    ptx::Mbarrier& full_barrier = stage.acquire();
    const uint32_t cut = cut_spans_ >> first_lane;
    const uint32_t gathered = ((cut | cut >> 1) & 0x55) * 3 & kAllSpans;
    if (gathered == 0) {
      start_boxes(chunk, full_barrier, first_lane);
    } else {
      if (gathered != kAllSpans)
        start_some_boxes(chunk, full_barrier, first_lane, kAllSpans & ~gathered);
      gather_runs(index, chunk, full_barrier, gathered);
    }
    if (ptx::elect_one()) {
      full_barrier.arrive_expect_tx((kSpans - __popc(gathered)) * (sizeof(Chunk) / kSpans));
    }
    __syncwarp();
  }

 private:
  using Base = PageRows<Config, Chunk::kRowCount>;
  using Base::cache, Base::columns, Base::look_up, Base::pages, Base::row_of;
  using Base::find_cut_spans, Base::kSpans, Base::kWarpChunks, Base::own_span;
  using Base::for_keys_, Base::params_, Base::work_;
  using typename Base::Row;
  static constexpr uint32_t kAllSpans = (1U << kSpans) - 1;
  // This warp's time for each chunk bounds FP8 decodes, so it keeps what it needs of the work at
  // hand. With two walks, 32 registers are too few for that.
  static constexpr bool kKeepsWork = Config::kKvBytes > 1 || Config::kProducerRegisters > 32;

  SOFTFUSE_DEVICE int span_boxes() const {
    return Config::kKvBytes > 1 && params_.spans_take_small_boxes ? kSpanKeys / kSmallBoxKeys : 1;
  }

  SOFTFUSE_DEVICE void take_work() {
    policy_ = ptx::cache_policy(
        static_cast<ptx::Reuse>(ptx::uniform(static_cast<int>(work_->key_reuse))));
    kv_head_ = ptx::uniform(work_->kv_head);
  }

  SOFTFUSE_DEVICE void take_spans(int first_chunk) {
    if (kKeepsWork) take_work();
    const Row span = own_span(first_chunk);
#pragma unroll 1
    for (int box = 0; box < span_boxes(); ++box) {
      places_.boxes[box][ptx::opaque(ptx::lane())] =
          look_up({span.key + box * kSmallBoxKeys, span.live}, ptx::kWarpThreads * kSpanKeys);
    }
    cut_spans_ = find_cut_spans(span);
  }

  // By one lane.
  SOFTFUSE_DEVICE void start_box(Chunk& chunk, ptx::Mbarrier& full_barrier, KeyPlace place,
                                 int span, int box) const {
#pragma unroll
    for (int panel = 0; panel < Chunk::kPanels; ++panel) {
      ptx::tma_load(for_keys_ ? params_.keys : params_.values,
                    {{panel * Chunk::kPanelColumns, place.slot, kv_head_, place.page, 0}},
                    chunk.panel_address(panel, span * kSpanKeys + box * kSmallBoxKeys),
                    full_barrier, policy_);
    }
  }

  // These loops stay rolled, since a short tile waits for each instruction that the cache lacks.
  SOFTFUSE_DEVICE void start_boxes(Chunk& chunk, ptx::Mbarrier& full_barrier, int first_lane) {
    constexpr int kAtOnce = min(kSpans, 4);
    if (!kKeepsWork) take_work();
#pragma unroll 1
    for (int step = 0; step < kSpans * span_boxes(); step += kAtOnce) {
      const int box = step / unsigned{kSpans};
      const int first = step % unsigned{kSpans};
      // Apart from the copies, so that their latencies overlap.
      KeyPlace places[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) places[i] = places_.boxes[box][first_lane + first + i];
      if (ptx::elect_one()) {
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i) start_box(chunk, full_barrier, places[i], first + i, box);
      }
      __syncwarp();
    }
  }

  SOFTFUSE_DEVICE void start_some_boxes(Chunk& chunk, ptx::Mbarrier& full_barrier, int first_lane,
                                        uint32_t spans) {
    if (!kKeepsWork) take_work();
#pragma unroll 1
    for (int step = 0; step < kSpans * span_boxes(); ++step) {
      const int box = step / unsigned{kSpans};
      const int span = step % unsigned{kSpans};
      const KeyPlace place = places_.boxes[box][first_lane + span];
      if ((spans >> span & 1) != 0 && ptx::elect_one())
        start_box(chunk, full_barrier, place, span, box);
      __syncwarp();
    }
  }

  SOFTFUSE_DEVICE bool take_rows(int index) {
    const tile::ChunkWalk<Chunk> walk;
    const Row first = row_of(index, walk.listed_row());
    if (first.live.begin >= first.live.end) {
      return walk.list(places_.rows,
                       {tile::kDeadRow, tile::kDeadRow, tile::kDeadRow, tile::kDeadRow});
    }
    PageTable table = pages();
    if (table.ids.dtype != DType::kInt32 || table.ids.stride_bytes[1] != sizeof(int32_t))
      return list_rows(table, first);
    // As constants, these two halve the instructions of a lookup.
    table.ids.dtype = DType::kInt32;
    table.ids.stride_bytes[1] = sizeof(int32_t);
    return list_rows(table, first);
  }

  // Without a branch, so that a lane's loads from the table wait together.
  SOFTFUSE_DEVICE bool list_rows(const PageTable& table, Row first) {
    const tile::ChunkWalk<Chunk> walk;
    const int sequence = work_->sequence.index;
    ptx::prefetch(table.entry_of(sequence, max(first.key - Config::kBlockKeys, 0)));
    const auto page_vecs = static_cast<uint32_t>(cache().stride_bytes[0] / ptx::kCopyBytes);
    const auto slot_vecs = static_cast<uint32_t>(cache().stride_bytes[1] / ptx::kCopyBytes);
    tile::RowQuad offsets;
    bool has_bad_page = false;
#pragma unroll
    for (int i = 0; i < tile::kQuadRows; ++i) {
      const int key = first.key + i * walk.kStepRows;
      const int nearest = clamp(key, first.live.begin, first.live.end - 1);
      const KeyPlace place = table.find(sequence, nearest);
      has_bad_page |= place.page == kNoPage;
      offsets.values[i] = (nearest == key) & (place.page != kNoPage)
                              ? place.page * page_vecs + place.slot * slot_vecs
                              : tile::kDeadRow;
    }
    if (for_keys_ && has_bad_page) work_->has_bad_page = true;
    return walk.list(places_.rows, offsets);
  }

  SOFTFUSE_DEVICE void gather_chunk(Chunk& chunk, ptx::Mbarrier& full_barrier,
                                    bool are_all_live) const {
    tile::ChunkWalk<Chunk>().start_copies(chunk, cache().at(0, 0, work_->kv_head), places_.rows,
                                          columns(), are_all_live);
    full_barrier.cp_async_arrive();
    full_barrier.arrive_by_warp();
  }

  SOFTFUSE_DEVICE void gather_runs(int index, Chunk& chunk, ptx::Mbarrier& full_barrier,
                                   uint32_t spans) const {
    const Row own = row_of(index, ptx::opaque(ptx::lane()));
#pragma unroll 1
    for (int row = 0; spans != 0; row += tile::kRunRows, spans >>= 2) {
      if ((spans & 1) == 0) continue;
      const KeyPlace place = look_up({own.key + row, own.live}, Config::kBlockKeys);
      tile::RunWalk<Chunk>().start_copies(
          chunk, row,
          {cache().at(place.page, place.slot, work_->kv_head),
           __ballot_sync(ptx::kAllLanes, place.page != kNoPage), columns(), cache().stride_bytes[3],
           params_.pages_are_vectorized});
    }
    full_barrier.cp_async_arrive();
    if (!params_.pages_are_vectorized) ptx::fence_proxy_async();
    __syncwarp();
  }

  Places& places_;
  uint32_t cut_spans_ = ~0U;
  uint64_t policy_ = 0;
  int kv_head_ = 0;
};

}  // namespace softfuse::sm90
