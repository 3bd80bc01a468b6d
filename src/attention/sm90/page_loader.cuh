// A page loader: one warp that keeps the ring of keys, or that of values, full from a paged cache.
// FP8 rows first go through a queue of the warp's own, from which it widens them into the ring.
#pragma once

#include <type_traits>

#include "attention/sm90/page_walk.cuh"
#include "attention/sm90/params.h"
#include "attention/sm90/shared_storage.cuh"

namespace softfuse::sm90 {

template <class Config, bool kForKeys>
class PageLoader {
 public:
  SOFTFUSE_DEVICE PageLoader(const ForwardParams& params, SharedStorage<Config>& shared)
      : params_(params), shared_(shared) {}

  SOFTFUSE_DEVICE void run() {
    if (params_.pages_take_boxes) hw::prefetch_map(kForKeys ? params_.keys : params_.values);
    for (tile::Cursor<Config::kWorkSlots> place;; place.advance()) {
      shared_.work_ring.wait(place);
      const Assignment& work = shared_.work[place.slot];
      if (work.blocks == 0) break;
      load_tile(work);
      shared_.work_ring.release(place);
      __syncwarp();
    }
    if constexpr (kIsFp8) {
      for (; queued_ > 0; --queued_) widen_oldest();
    }
    hw::wait_for_all_copies();
  }

 private:
  static constexpr ForwardShape kShape = Config::kShape;
  static constexpr bool kIsFp8 = Config::kSource == Source::kFp8Pages;
  static_assert(kShape.fp8_stages * kShape.fp8_keys <= 2 * Config::kBlockKeys,
                "rows held back for longer would keep the work that follows them from being drawn");

  using Tile = std::conditional_t<kForKeys, typename Config::KeyTile, typename Config::ValueTile>;
  using Narrow = tile::NarrowTile<kShape.fp8_keys, kForKeys ? kShape.dim : kShape.dim_v>;
  using Walk = PageWalk<Config, kForKeys, std::conditional_t<kIsFp8, Narrow, Tile>>;

  template <class ForKeys, class ForValues>
  static SOFTFUSE_DEVICE auto& own(ForKeys& for_keys, ForValues& for_values) {
    if constexpr (kForKeys) {
      return for_keys;
    } else {
      return for_values;
    }
  }
  SOFTFUSE_DEVICE auto& ring() const { return own(shared_.key_ring, shared_.value_ring); }
  SOFTFUSE_DEVICE Tile& tile() const { return own(shared_.keys, shared_.values)[cursor_.slot]; }
  SOFTFUSE_DEVICE Narrow& narrow(int slot) const {
    return own(shared_.narrow.keys, shared_.narrow.values)[slot];
  }

  SOFTFUSE_DEVICE void load_tile(const Assignment& work) {
    Walk walk(params_, work, shared_.span_places[kForKeys]);
    for (int chunk = 0; chunk < work.blocks * Walk::kBlockChunks; ++chunk) {
      const int asking_chunk = greater(work.blocks - Config::kBlocksAhead, 0) * Walk::kBlockChunks;
      if (kForKeys && chunk == asking_chunk && hw::elect_lane()) shared_.wants_work.arrive();
      if constexpr (kIsFp8) {
        const int slot = make_room();
        walk.start_copy(chunk, narrow(slot), shared_.narrow.filled[kForKeys][slot]);
      } else {
        walk.start_copy(chunk, tile(), ring().claim(cursor_));
        cursor_.advance();
      }
    }
  }

  // Returns a free slot of the queue.
  SOFTFUSE_DEVICE int make_room() {
    if (queued_ == kShape.fp8_stages) {
      const int slot = oldest_.slot;
      widen_oldest();
      return slot;
    }
    return queued_++;
  }

  SOFTFUSE_DEVICE void widen_oldest() {
    if (widened_rows_ == 0) ring().claim(cursor_);
    shared_.narrow.filled[kForKeys][oldest_.slot].wait(oldest_.lap_parity);
    if (params_.problem.k.dtype == DType::kFloat8E4M3) {
      narrow(oldest_.slot).template widen<Float8E4M3>(tile(), widened_rows_);
    } else {
      narrow(oldest_.slot).template widen<Float8E5M2>(tile(), widened_rows_);
    }
    oldest_.advance();
    widened_rows_ = (widened_rows_ + kShape.fp8_keys) % Config::kBlockKeys;
    if (widened_rows_ == 0) hw::publish_shared_writes();
    __syncwarp();
    if (widened_rows_ > 0) return;
    if (hw::elect_lane()) ring().filled(cursor_).arrive();
    __syncwarp();
    cursor_.advance();
  }

  const ForwardParams& params_;
  SharedStorage<Config>& shared_;
  tile::Cursor<kForKeys ? kShape.key_stages : kShape.value_stages> cursor_;

  tile::Cursor<kShape.fp8_stages> oldest_;
  int queued_ = 0;
  int widened_rows_ = 0;
};

}  // namespace softfuse::sm90
