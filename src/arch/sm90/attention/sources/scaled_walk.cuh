// A warp's walk through pages that have a scale for each token. As in page_walk.cuh, a span is a
// TMA box, or else its run is gathered, here a word at a time. Each lane copies one row's scale.
#pragma once

#include "arch/sm90/attention/sources/page_rows.cuh"
#include "arch/sm90/tile/pipeline.cuh"

namespace softfuse::sm90 {

// Which words of a `tile::ScaledTile`'s rows a head of this cache takes.
SOFTFUSE_DEVICE Range words_of(const View<4>& cache, int kv_head, int columns) {
  const int first =
      reinterpret_cast<uintptr_t>(cache.at(0, 0, kv_head)) % ptx::kCopyBytes / kWordBytes;
  return {first, first + columns / kWordBytes};
}

template <class Config, class Chunk>
class ScaledWalk : public PageRows<Config, Chunk::kRowCount> {
 public:
  SOFTFUSE_DEVICE ScaledWalk(const ForwardParams& params, bool for_keys) : Base(params, for_keys) {}

  SOFTFUSE_DEVICE void start_tile(const WorkTile& work) {
    work_ = &work;
    kv_head_ = ptx::uniform(work.kv_head);
    // See `PageMaps::map_words`.
    const bool is_aligned = cache().rows_aligned_to(ptx::kCopyBytes);
    const auto origin = reinterpret_cast<uintptr_t>(cache().data) % ptx::kCopyBytes;
    const int64_t byte = origin + cache().offset(0, 0, kv_head_);
    box_word_ = is_aligned ? 0 : byte / kWordBytes & -(ptx::kCopyBytes / kWordBytes);
    box_head_ = is_aligned ? kv_head_ : 0;
    policy_ =
        ptx::cache_policy(static_cast<ptx::Reuse>(ptx::uniform(static_cast<int>(work.key_reuse))));
  }

  // The usual lookups come before the wait for the chunk's pipeline stage.
  SOFTFUSE_DEVICE void start_copy(unsigned index, Chunk& chunk, const tile::ProducerPlace& stage) {
    const int first_lane = index % Base::kWarpChunks * Base::kSpans;
    if (first_lane == 0 && params_.pages_take_boxes) take_spans(index);

    ptx::Mbarrier& full_barrier = stage.acquire();
    int boxes = 0;
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      const int first_span = first_lane + run * kRunSpans;
      if ((cut_spans_ >> first_span) % (1 << kRunSpans) == 0) {
        start_boxes(chunk, run * kRunRows, first_span, full_barrier);
        boxes += kRunSpans;
      } else {
        gather(chunk, run * kRunRows, index);
      }
    }
    full_barrier.cp_async_arrive();
    __syncwarp();
    if (ptx::elect_one()) full_barrier.arrive_expect_tx(boxes * kSpanKeys * sizeof(chunk.words[0]));
    __syncwarp();
  }

 private:
  using Base = PageRows<Config, Chunk::kRowCount>;
  using Base::cache, Base::columns, Base::for_keys_, Base::params_, Base::work_;
  static constexpr int kRunRows = ptx::kWarpThreads;
  static constexpr int kRunSpans = kRunRows / kSpanKeys;
  static constexpr int kRuns = Chunk::kRowCount / kRunRows;

  static SOFTFUSE_DEVICE const std::byte* address_in(int lane, const std::byte* own) {
    return reinterpret_cast<const std::byte*>(
        __shfl_sync(ptx::kAllLanes, reinterpret_cast<uintptr_t>(own), lane));
  }

  SOFTFUSE_DEVICE const View<4>& scales() const {
    return (for_keys_ ? params_.problem.scaled_keys : params_.problem.scaled_values).scales.values;
  }

  // Null for a dead row.
  SOFTFUSE_DEVICE const std::byte* scale_of(KeyPlace place) const {
    return place.page == kNoPage ? nullptr : scales().at(place.page, place.slot, kv_head_);
  }

  SOFTFUSE_DEVICE void take_spans(int first_chunk) {
    const auto span = this->own_span(first_chunk);
    own_span_ = this->look_up(span, ptx::kWarpThreads * kSpanKeys);
    own_scales_ = scale_of(own_span_);
    cut_spans_ = this->find_cut_spans(span);
  }

  SOFTFUSE_DEVICE void start_boxes(Chunk& chunk, int first_row, int first_span,
                                   ptx::Mbarrier& full_barrier) const {
    const unsigned lane = ptx::lane();
    const std::byte* const first_scale = address_in(first_span + lane / kSpanKeys, own_scales_);
    KeyPlace places[kRunSpans];
#pragma unroll
    for (int span = 0; span < kRunSpans; ++span) {
      places[span] = {__shfl_sync(ptx::kAllLanes, own_span_.page, first_span + span),
                      __shfl_sync(ptx::kAllLanes, own_span_.slot, first_span + span)};
    }
    ptx::cp_async_part<sizeof(float)>(chunk.scale_address(first_row + lane),
                                      first_scale + scale_offset_, first_scale != nullptr);
    if (ptx::elect_one()) {
#pragma unroll
      for (int span = 0; span < kRunSpans; ++span) {
        ptx::tma_load(for_keys_ ? params_.keys : params_.values,
                      {{box_word_, places[span].slot, box_head_, places[span].page, 0}},
                      ptx::shared_address(chunk.words[first_row + span * kSpanKeys]), full_barrier,
                      policy_);
      }
    }
    __syncwarp();
  }

  // Dead rows become zeros.
  SOFTFUSE_DEVICE void gather(Chunk& chunk, int first_row, int index) const {
    constexpr int kRowsAtOnce = 4;
    const int lane = ptx::opaque(ptx::lane());
    const KeyPlace own = this->look_up(this->row_of(index, first_row + lane), Config::kBlockKeys);
    ptx::cp_async_part<sizeof(float)>(chunk.scale_address(first_row + lane), scale_of(own),
                                      own.page != kNoPage);
    const uint32_t live_rows = __ballot_sync(ptx::kAllLanes, own.page != kNoPage);
    const std::byte* const own_row = cache().at(own.page, own.slot, kv_head_);
    const Range words = words_of(cache(), kv_head_, columns());
    const uint32_t destination = ptx::shared_address(&chunk.words[first_row][words.begin + lane]);
#pragma unroll 1
    for (int row = 0; row < kRunRows; row += kRowsAtOnce) {
      const std::byte* sources[kRowsAtOnce];
#pragma unroll
      for (int i = 0; i < kRowsAtOnce; ++i) sources[i] = address_in(row + i, own_row);
#pragma unroll
      for (int word = 0; word < Chunk::kRowWords; word += ptx::kWarpThreads) {
        if (word + lane >= words.size()) break;
#pragma unroll
        for (int i = 0; i < kRowsAtOnce; ++i) {
          ptx::cp_async_part<kWordBytes>(
              destination + (row + i) * sizeof(chunk.words[0]) + word * kWordBytes,
              sources[i] + (word + lane) * kWordBytes, (live_rows >> (row + i) & 1) != 0);
        }
      }
    }
  }

  int64_t scale_offset_ = scales().offset(0, ptx::lane() % kSpanKeys);
  KeyPlace own_span_{};
  const std::byte* own_scales_ = nullptr;
  uint32_t cut_spans_ = ~0U;
  int kv_head_ = 0;
  int box_word_ = 0;
  int box_head_ = 0;
  uint64_t policy_ = 0;
};

}  // namespace softfuse::sm90
