// A gatherer: one warp that keeps the ring of keys, or that of values, full from a paged cache.
//
// Each lane looks up one key of a run of 32, and then the lanes copy the rows together. So any page
// size costs the same, and a dead row is never read: it is filled with zeros.
#pragma once

#include <type_traits>

#include "attention/sm90/params.h"
#include "attention/sm90/shared_storage.cuh"
#include "cuda/tile/gather.cuh"

namespace softfuse::sm90 {

template <class Config, bool kForKeys>
class Gatherer {
 public:
  SOFTFUSE_DEVICE Gatherer(const ForwardParams& params, SharedStorage<Config>& shared)
      : params_(params), shared_(shared) {}

  SOFTFUSE_DEVICE void run() {
    for (tile::Cursor<Config::kWorkSlots> place;; place.advance()) {
      shared_.work_ring.wait(place);
      const Assignment& work = shared_.work[place.slot];
      if (work.blocks == 0) break;
      gather_tile(work);
      __syncwarp();
      shared_.work_ring.release(place);
      __syncwarp();
    }
    hw::wait_for_all_copies();
    if constexpr (kIsFp8) {
      for (; waiting_runs_ > 0; --waiting_runs_) widen_oldest();
    }
  }

 private:
  using Tile = std::conditional_t<kForKeys, typename Config::KeyTile, typename Config::ValueTile>;
  static constexpr ForwardShape kShape = Config::kShape;
  static constexpr bool kIsFp8 = Config::kSource == Source::kFp8Pages;
  static constexpr int kDead = -1;
  static_assert(kShape.fp8_runs * tile::kRunRows <= 2 * Config::kBlockKeys,
                "runs held back for longer would keep the work that follows them from being drawn");

  SOFTFUSE_DEVICE auto& stream() const {
    if constexpr (kForKeys) {
      return shared_.keys;
    } else {
      return shared_.values;
    }
  }
  SOFTFUSE_DEVICE auto& ring() const {
    if constexpr (kForKeys) {
      return shared_.key_ring;
    } else {
      return shared_.value_ring;
    }
  }
  SOFTFUSE_DEVICE auto& narrow_run(int index) const {
    if constexpr (kForKeys) {
      return shared_.narrow.keys[index];
    } else {
      return shared_.narrow.values[index];
    }
  }
  SOFTFUSE_DEVICE const View<4>& cache() const {
    return kForKeys ? params_.problem.k : params_.problem.v;
  }

  // Last block first. A short block lies at the end of its rows, as `tile::load_rows` leaves it.
  SOFTFUSE_DEVICE void gather_tile(const Assignment& work) {
    int block = work.blocks - 1;
    int row = 0;
    KeyPlace next = look_up(work, block, row);
    // Two blocks ahead hides the scheduler's latency.
    const int asking_block = lesser(block, 1);
    while (block >= 0) {
      if (kForKeys && block == asking_block && row == 0 && hw::elect_lane()) {
        shared_.wants_work.arrive();
      }
      const KeyPlace place = next;
      row = (row + tile::kRunRows) % Config::kBlockKeys;
      if (row == 0) --block;
      next = look_up(work, block, row);
      take_run(work, place);
    }
  }

  SOFTFUSE_DEVICE KeyPlace look_up(const Work& work, int block, int first_row) const {
    const Range keys = block_of(work.keys, greater(block, 0), Config::kBlockKeys);
    const int key = keys.end - Config::kBlockKeys + first_row + hw::lane();
    if (block < 0 || key < keys.begin) return {.slot = kDead};
    return params_.problem.pages.find(work.sequence.index, key);
  }

  SOFTFUSE_DEVICE tile::RowSource source(const Work& work, KeyPlace place) const {
    const bool is_held = params_.problem.pages.holds(place);
    if (kForKeys && place.slot != kDead && !is_held) {
      params_.schedule.has_bad_page[work.sequence.index] = 1;
      params_.schedule.plan->has_bad_pages = 1;
    }
    return {cache().at(place.page, place.slot, work.kv_head),
            __ballot_sync(hw::kAllLanes, place.slot != kDead && is_held),
            kForKeys ? params_.problem.dim : params_.problem.dim_v, cache().stride_bytes[3],
            params_.pages_take_vectors};
  }

  SOFTFUSE_DEVICE void take_run(const Assignment& work, KeyPlace place) {
    if constexpr (kIsFp8) {
      if (waiting_runs_ == kShape.fp8_runs) {
        hw::wait_for_copies<kShape.fp8_runs - 1>();
        widen_oldest();
        --waiting_runs_;
      }
      const int newest = oldest_run_ + waiting_runs_ -
                         (oldest_run_ + waiting_runs_ < kShape.fp8_runs ? 0 : kShape.fp8_runs);
      narrow_run(newest).start_gather(source(work, place));
      // The softmax takes only the scale's size.
      if (kForKeys)
        negated_runs_ = (negated_runs_ & ~(1U << newest)) | uint32_t{work.key_scale < 0} << newest;
      ++waiting_runs_;
    } else {
      fill_run([&](Tile& tile) { tile::start_gather(tile, filled_rows_, source(work, place)); });
    }
  }

  SOFTFUSE_DEVICE void widen_oldest() {
    fill_run([&](Tile& tile) {
      narrow_run(oldest_run_)
          .widen(tile, filled_rows_, params_.widening,
                 kForKeys && (negated_runs_ >> oldest_run_ & 1) != 0);
    });
    if (++oldest_run_ == kShape.fp8_runs) oldest_run_ = 0;
  }

  template <class Fill>
  SOFTFUSE_DEVICE void fill_run(Fill fill) {
    if (filled_rows_ == 0) ring().claim(cursor_);
    fill(stream()[cursor_.slot]);
    filled_rows_ = (filled_rows_ + tile::kRunRows) % Config::kBlockKeys;
    if (filled_rows_ > 0) return;

    hw::Barrier& filled = ring().filled(cursor_);
    if constexpr (!kIsFp8) filled.also_wait_for_copies();
    if (kIsFp8 || !params_.pages_take_vectors) hw::publish_shared_writes();
    __syncwarp();
    if (hw::elect_lane()) filled.arrive();
    __syncwarp();
    cursor_.advance();
  }

  const ForwardParams& params_;
  SharedStorage<Config>& shared_;
  tile::Cursor<kForKeys ? kShape.key_stages : kShape.value_stages> cursor_;
  int filled_rows_ = 0;

  // FP8 runs wait in a queue of this warp's own.
  int oldest_run_ = 0;
  int waiting_runs_ = 0;
  uint32_t negated_runs_ = 0;
};

}  // namespace softfuse::sm90
