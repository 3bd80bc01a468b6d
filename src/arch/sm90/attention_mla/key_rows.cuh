// Half of a block's keys: where they lie in the cache, and how a warp gathers them.
#pragma once

#include "arch/sm90/attention_mla/config.cuh"

namespace softfuse::sm90::mla {

// Eight lanes share 128 bytes of a row, so the warp copies four rows in a step.
inline constexpr int kRowLanes = kPanelRowBytes / ptx::kCopyBytes;
inline constexpr int kStepRows = ptx::kWarpThreads / kRowLanes;
inline constexpr int kOwnKeys = kBlockKeys / kHalves;
inline constexpr int kSteps = kOwnKeys / kStepRows;
static_assert(kOwnKeys == ptx::kWarpThreads, "each lane looks up one key");

SOFTFUSE_DEVICE int row_in_step() { return ptx::lane() / kRowLanes; }
SOFTFUSE_DEVICE int own_byte() { return ptx::lane() % kRowLanes * ptx::kCopyBytes; }

// The addresses of one vector of each of a lane's rows in a stage.
struct StageVecs {
  static SOFTFUSE_DEVICE StageVecs swizzled(uint32_t tile, int first_row, int byte) {
    return {tile + swizzled_offset(kBlockKeys, first_row, byte), kPanelRowBytes / 2};
  }
  static SOFTFUSE_DEVICE StageVecs plain(uint32_t panel, int first_row, int byte) {
    return {panel + first_row * kPanelRowBytes + byte, 0};
  }

  SOFTFUSE_DEVICE uint32_t operator[](int step) const {
    return (first ^ step % 2 * flip) + step * kStepRows * kPanelRowBytes;
  }

  uint32_t first;
  uint32_t flip;  // In every other step, the swizzle swaps the halves of a row.
};

// What a lookup needs of a work tile. Each load of that from shared memory would wait long.
struct TileKeys {
  SOFTFUSE_DEVICE explicit TileKeys(const WorkTile& work)
      : blocks(work.blocks),
        live{work.first_live_key, work.sequence.keys.end},
        sequence(work.sequence.index),
        kv_head(work.kv_head) {}

  KeyBlocks blocks;
  Range live;
  int sequence;
  int kv_head;
};

// All calls are made by the whole warp.
class KeyRows {
 public:
  template <class Config>
  static SOFTFUSE_DEVICE KeyRows find(const PageTable& pages, const TileKeys& tile, int block,
                                      int first_row, bool& has_bad_page) {
    const Range keys = tile.blocks.keys_of<false>(block, kBlockKeys);
    const int key = Config::first_key_of(keys) + first_row + ptx::lane();
    KeyRows rows;
    rows.kv_head_ = tile.kv_head;
    if (key >= max(keys.begin, tile.live.begin) && key < tile.live.end) {
      // The walk goes backwards.
      ptx::prefetch(pages.entry_of(tile.sequence, max(key - kBlockKeys, 0)));
      rows.place_ = pages.find(tile.sequence, key);
      if (rows.place_.page == kNoPage) has_bad_page = true;
    }
    rows.live_ = __ballot_sync(ptx::kAllLanes, rows.is_live());
    return rows;
  }

  // These two are of the lane's own key.
  SOFTFUSE_DEVICE bool is_live() const { return place_.page != kNoPage; }
  SOFTFUSE_DEVICE KeyPlace place() const { return place_; }

  SOFTFUSE_DEVICE int kv_head() const { return kv_head_; }

  SOFTFUSE_DEVICE bool are_all_live() const { return live_ == ptx::kAllLanes; }

  // Whether each span is all live or all dead.
  SOFTFUSE_DEVICE bool has_whole_spans() const {
    static_assert(kSpanKeys == 16);
    return (live_ & 0x00010001) * 0xFFFF == live_;
  }

  SOFTFUSE_DEVICE KeyPlace place_of(int row) const {
    return {__shfl_sync(ptx::kAllLanes, place_.page, row),
            __shfl_sync(ptx::kAllLanes, place_.slot, row)};
  }

  // Where this lane's vectors start, for each step.
  using Sources = std::array<const std::byte*, kSteps>;

  SOFTFUSE_DEVICE Sources sources_in(const View<4>& cache) const {
    const auto own = reinterpret_cast<uintptr_t>(own_row(cache));
    Sources sources;
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const int row = step * kStepRows + row_in_step();
      sources[step] =
          reinterpret_cast<const std::byte*>(__shfl_sync(ptx::kAllLanes, own, row) + own_byte());
    }
    return sources;
  }

  // 128 bytes of each row. Dead rows, and what lies past `row_bytes`, become zeros.
  template <bool kAreAllLive>
  SOFTFUSE_DEVICE void gather(StageVecs vecs, const Sources& sources, int byte,
                              int row_bytes) const {
    const uint32_t live_rows = kAreAllLive ? ptx::kAllLanes : live_ >> row_in_step();
    const uint32_t live = byte + own_byte() < row_bytes ? live_rows : 0;
#pragma unroll
    for (int step = 0; step < kSteps; ++step)
      ptx::cp_async(vecs[step], sources[step] + byte, (live & 1U << step * kStepRows) != 0);
  }

  // The same for rows that are not whole, aligned vectors.
  template <class Unit>
  SOFTFUSE_DEVICE void gather_elements(StageVecs vecs, const View<4>& cache, int column,
                                       int columns) const {
    constexpr int kUnits = ptx::kCopyBytes / sizeof(Unit);
    const int first = column + own_byte() / sizeof(Unit);
#pragma unroll 1
    for (int step = 0; step < kSteps; ++step) {
      const KeyPlace place = place_of(step * kStepRows + row_in_step());
      const int count = place.page != kNoPage ? columns - first : 0;
      auto* const units = static_cast<Unit*>(__cvta_shared_to_generic(vecs[step]));
#pragma unroll 1
      for (int i = 0; i < kUnits; ++i)
        units[i] = i < count ? cache.load<Unit>(place.page, place.slot, kv_head_, first + i) : 0;
    }
  }

 private:
  SOFTFUSE_DEVICE const std::byte* own_row(const View<4>& cache) const {
    return cache.at(place_.page, place_.slot, kv_head_);
  }

  KeyPlace place_{kNoPage, 0};
  uint32_t live_;
  int kv_head_;
};

}  // namespace softfuse::sm90::mla
