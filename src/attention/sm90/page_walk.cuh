// A warp's walk through the pages under one tile, which it copies to shared memory chunk by chunk.
//
// Blocks are laid out so that each span of 16 rows holds keys from a multiple of 16. Where the page
// size is a multiple too, a span is one TMA box. A span with both live and dead rows cannot be, so
// the lanes gather the run of 32 rows around it, with zeros for the dead ones. With other page sizes
// they gather every run.
#pragma once

#include "attention/sm90/params.h"
#include "attention/sm90/shared_storage.cuh"
#include "cuda/tile/gather.cuh"

namespace softfuse::sm90 {

// `Chunk` is the type of the shared tile that is filled at a time: a block, or a part of one.
template <class Config, bool kForKeys, class Chunk>
class PageWalk {
 public:
  static constexpr int kBlockChunks = Config::kBlockKeys / Chunk::kRowCount;

  SOFTFUSE_DEVICE PageWalk(const ForwardParams& params, const Assignment& work)
      : params_(params), work_(work), next_(look_up_spans(0)) {}

  // Chunks count from 0, and come in that order: last block first.
  SOFTFUSE_DEVICE void start_copy(int index, Chunk& chunk, hw::Barrier& filled) {
    const int first_lane = index % kWarpChunks * kSpans;
    if (first_lane == 0) take_spans(index);

    const uint32_t cut = cut_spans_ >> first_lane;
    const uint32_t gathered = ((cut | cut >> 1) & 0x55) * 3 & kAllSpans;
    start_boxes(chunk, filled, first_lane, ~gathered);
    if (gathered != 0) gather_runs(index, chunk, filled, gathered);
    if (hw::elect_lane()) {
      filled.arrive_and_expect((kSpans - __popc(gathered)) * (sizeof(Chunk) / kSpans));
    }
    __syncwarp();
  }

 private:
  static constexpr int kSpans = Chunk::kRowCount / kSpanKeys;
  static constexpr int kRuns = Chunk::kRowCount / tile::kRunRows;
  static constexpr uint32_t kAllSpans = (1U << kSpans) - 1;
  // Each lane looks up one span, so one load from the table serves this many chunks.
  static constexpr int kWarpChunks = hw::kWarpThreads / kSpans;
  // TMA fills a box outside its tensor with zeros.
  static constexpr int kNoPage = -1;

  SOFTFUSE_DEVICE const PageTable& pages() const { return params_.problem.pages; }

  // A row's key, and the keys of its block that may be read. A short block lies at the end of its
  // rows, but for the rest of its last span.
  struct Row {
    SOFTFUSE_DEVICE bool is_live() const { return key >= live.begin && key < live.end; }

    int key;
    Range live;
  };
  SOFTFUSE_DEVICE Row row_of(int chunk, int row) const {
    const int block = work_.blocks - 1 - chunk / kBlockChunks;
    const Range keys = block_of(work_.keys, greater(block, 0), Config::kBlockKeys);
    return {Config::first_key_of(keys) + chunk % kBlockChunks * Chunk::kRowCount + row,
            {greater(keys.begin, work_.first_live_key), block < 0 ? 0 : work_.sequence.keys.end}};
  }

  SOFTFUSE_DEVICE Row own_span(int first_chunk) const {
    return row_of(first_chunk + hw::lane() / kSpans, hw::lane() % kSpans * kSpanKeys);
  }

  SOFTFUSE_DEVICE KeyPlace look_up(Row row) const {
    return row.is_live() ? pages().find(work_.sequence.index, row.key) : KeyPlace{.slot = -1};
  }
  SOFTFUSE_DEVICE KeyPlace look_up_spans(int first_chunk) const {
    return look_up(own_span(first_chunk));
  }

  SOFTFUSE_DEVICE int checked_page(KeyPlace place) const {
    const bool is_held = pages().holds(place);
    if (kForKeys && place.slot >= 0 && !is_held) {
      params_.schedule.has_bad_page[work_.sequence.index] = 1;
      params_.schedule.plan->has_bad_pages = 1;
    }
    return place.slot >= 0 && is_held ? static_cast<int>(place.page) : kNoPage;
  }

  SOFTFUSE_DEVICE void take_spans(int first_chunk) {
    const auto [key, live] = own_span(first_chunk);
    const int live_rows = lesser(key + (kSpanKeys - 1), live.end - 1) - greater(key, live.begin) + 1;
    cut_spans_ = __ballot_sync(hw::kAllLanes, !params_.pages_take_boxes || (0 < live_rows && live_rows < kSpanKeys));
    page_ = checked_page(next_);
    slot_ = greater(next_.slot, 0);
    next_ = look_up_spans(first_chunk + kWarpChunks);
  }

  SOFTFUSE_DEVICE void start_boxes(Chunk& chunk, hw::Barrier& filled, int first_lane, uint32_t spans) const {
    const uint64_t policy = hw::cache_policy(work_.key_reuse);
    const int kv_head = hw::uniform(work_.kv_head);
#pragma unroll
    for (int span = 0; span < kSpans; ++span) {
      const int page = __shfl_sync(hw::kAllLanes, page_, first_lane + span);
      const int slot = __shfl_sync(hw::kAllLanes, slot_, first_lane + span);
      if ((spans >> span & 1) != 0 && hw::elect_lane()) {
#pragma unroll
        for (int panel = 0; panel < Chunk::kPanels; ++panel) {
          hw::load_box(kForKeys ? params_.keys : params_.values,
                       {{panel * Chunk::kPanelColumns, slot, kv_head, page, 0}},
                       chunk.panel_address(panel, span * kSpanKeys), filled, policy);
        }
      }
    }
    __syncwarp();
  }

  SOFTFUSE_DEVICE void gather_runs(int index, Chunk& chunk, hw::Barrier& filled, uint32_t spans) const {
    // All at once, since a load from the table would otherwise queue behind the copies.
    int run_pages[kRuns];
    const Row first = row_of(index, hw::lane());
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      run_pages[run] = checked_page(look_up({first.key + run * tile::kRunRows, first.live}));
    }

    const AttentionProblem& problem = params_.problem;
    const View<4>& cache = kForKeys ? problem.k : problem.v;
#pragma unroll 1
    for (int row = 0; spans != 0; row += tile::kRunRows, spans >>= 2) {
      const int page = run_pages[0];
#pragma unroll
      for (int run = 1; run < kRuns; ++run) run_pages[run - 1] = run_pages[run];
      if ((spans & 1) == 0) continue;
      const uint32_t slot = static_cast<uint32_t>(first.key + row) % pages().page_size;
      tile::start_gather(chunk, row,
                         {cache.at(page, slot, work_.kv_head), __ballot_sync(hw::kAllLanes, page != kNoPage),
                          kForKeys ? problem.dim : problem.dim_v, cache.stride_bytes[3],
                          params_.pages_take_vectors});
    }
    filled.also_wait_for_copies();
    if (!params_.pages_take_vectors) hw::publish_shared_writes();
    __syncwarp();
  }

  const ForwardParams& params_;
  const Assignment& work_;
  KeyPlace next_;  // This lane's span, one load ahead
  int page_;
  int slot_;
  uint32_t cut_spans_;
};

}  // namespace softfuse::sm90
