// Which key each row of a tile's chunks holds, and where the cache keeps it.
#pragma once

#include "arch/cuda/ptx/copy.cuh"
#include "arch/sm90/attention/work_tile.cuh"

namespace softfuse::sm90 {

// A chunk is what is filled at a time: a block, or a part of one. A tile's chunks count from 0, and
// take the last block first.
template <class Config, int kChunkRows>
class PageRows {
 public:
  static constexpr int kBlockChunks = Config::kBlockKeys / kChunkRows;

 protected:
  static constexpr int kSpans = kChunkRows / kSpanKeys;
  // Each lane looks up one span, so one load from the table serves this many chunks.
  static constexpr int kWarpChunks = ptx::kWarpThreads / kSpans;

  SOFTFUSE_DEVICE PageRows(const ForwardParams& params, bool for_keys)
      : params_(params), for_keys_(for_keys) {}

  SOFTFUSE_DEVICE const PageTable& pages() const { return params_.problem.pages; }
  SOFTFUSE_DEVICE const View<4>& cache() const {
    return for_keys_ ? params_.problem.k : params_.problem.v;
  }
  SOFTFUSE_DEVICE int columns() const {
    return for_keys_ ? params_.problem.dim : params_.problem.dim_v;
  }

  // A row's key, and the keys of its block that may be read. A short block lies at the end of its
  // rows, but for the rest of its last span.
  struct Row {
    SOFTFUSE_DEVICE bool is_live() const { return key >= live.begin && key < live.end; }

    int key;
    Range live;
  };
  SOFTFUSE_DEVICE Row row_of(unsigned chunk, int row) const {
    const int block = work_->blocks.count - 1 - chunk / kBlockChunks;
    const Range keys = work_->blocks.keys_of<Config::kLists>(max(block, 0), Config::kBlockKeys);
    const int end = work_->blocks.is_listed<Config::kLists>() ? keys.end : work_->sequence.keys.end;
    return {Config::first_key_of(keys) + static_cast<int>(chunk % kBlockChunks) * kChunkRows + row,
            {max(keys.begin, work_->first_live_key), block < 0 ? 0 : end}};
  }

  SOFTFUSE_DEVICE Row own_span(int first_chunk) const {
    const unsigned lane = ptx::opaque(ptx::lane());
    return row_of(first_chunk + lane / kSpans, lane % kSpans * kSpanKeys);
  }

  // A bit for each lane whose span has both live and dead rows.
  static SOFTFUSE_DEVICE uint32_t find_cut_spans(Row span) {
    const int live_rows =
        min(span.key + (kSpanKeys - 1), span.live.end - 1) - max(span.key, span.live.begin) + 1;
    __syncwarp();
    return __ballot_sync(ptx::kAllLanes, 0 < live_rows && live_rows < kSpanKeys);
  }

  // The walk goes backwards, so this also asks for the entry of the key `stride` before.
  SOFTFUSE_DEVICE KeyPlace look_up(Row row, int stride) const {
    if (!row.is_live()) return {kNoPage, 0};
    ptx::prefetch(pages().entry_of(work_->sequence.index, max(row.key - stride, 0)));
    const KeyPlace place = Config::find(params_.problem, work_->sequence, row.key);
    if (for_keys_ && place.page == kNoPage) work_->has_bad_page = true;
    return place;
  }

  const ForwardParams& params_;
  const WorkTile* work_ = nullptr;
  bool for_keys_;
};

}  // namespace softfuse::sm90
