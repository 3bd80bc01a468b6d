// Keeps the ring of keys, or that of values, full from a paged cache. FP8 rows go to the narrow
// ring.
#pragma once

#include <type_traits>

#include "arch/sm90/attention/page_walk.cuh"
#include "arch/sm90/attention/params.h"
#include "arch/sm90/attention/shared_storage.cuh"

namespace softfuse::sm90 {

// All calls are made by a whole warp. Listed rows have a loop of their own, which keeps their
// instructions out of the usual one.
template <class Config, class Chunk, int kSlots>
class PageLoader {
 public:
  SOFTFUSE_DEVICE PageLoader(const ForwardParams& params, SharedStorage<Config>& shared,
                             bool for_keys, Chunk (&chunks)[kSlots], tile::Ring<kSlots>& ring)
      : shared_(shared),
        for_keys_(for_keys),
        chunks_(chunks),
        ring_(ring),
        walk_(params, shared.places[for_keys], for_keys) {
    if (params.pages_take_boxes) hw::prefetch_map(for_keys ? params.keys : params.values);
  }

  // For a warp that does nothing else.
  template <bool kListsRows>
  SOFTFUSE_DEVICE void run() {
    tile::Cursor<kSlots> place;
    shared_.for_each_tile([&](const Assignment& work) {
      for (int chunk = 0, end = count_chunks(work); chunk < end; ++chunk, place.advance())
        load_chunk<kListsRows>(work, chunk, end, place);
    });
    hw::wait_for_all_copies();
  }

  static SOFTFUSE_DEVICE int count_chunks(const Assignment& work) {
    return hw::uniform(work.blocks) * Walk::kBlockChunks;
  }

  // Chunks count from 0, and take the last block first.
  template <bool kListsRows>
  SOFTFUSE_DEVICE void load_chunk(const Assignment& work, int chunk, int chunks,
                                  tile::Cursor<kSlots> place) {
    constexpr int kChunksAhead = Config::kBlocksAhead * Walk::kBlockChunks;
    if (for_keys_ && chunk == greater(chunks - kChunksAhead, 0) && hw::elect_lane())
      shared_.wants_work.arrive();
    if constexpr (kListsRows) {
      walk_.start_listed_copy(work, chunk, chunks_[place.slot], ring_, place);
    } else {
      walk_.start_copy(work, chunk, chunks_[place.slot], ring_, place);
    }
  }

 private:
  using Walk = PageWalk<Config, Chunk>;

  SharedStorage<Config>& shared_;
  bool for_keys_;
  Chunk* chunks_;
  tile::Ring<kSlots>& ring_;
  Walk walk_;
};

// Where keys and values are alike, their two warps run the same instructions. Short tiles gain
// 7% from that, since the roles' loops together outgrow the instruction cache.
template <class Config>
SOFTFUSE_DEVICE void load_pages(const ForwardParams& params, SharedStorage<Config>& shared,
                                bool for_keys) {
  const auto run = [&](bool is_keys, auto& chunks, auto& ring) {
    PageLoader loader(params, shared, is_keys, chunks, ring);
    params.pages_take_offsets ? loader.template run<true>() : loader.template run<false>();
  };
  if constexpr (std::is_same_v<decltype(shared.keys), decltype(shared.values)>) {
    run(for_keys, for_keys ? shared.keys : shared.values,
        for_keys ? shared.key_ring : shared.value_ring);
  } else {
    for_keys ? run(true, shared.keys, shared.key_ring)
             : run(false, shared.values, shared.value_ring);
  }
}

}  // namespace softfuse::sm90
