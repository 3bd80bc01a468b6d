// The loader: one warp that keeps the rings of queries full through TMA, and those of keys and
// values unless they have page loaders of their own. One lane would do, but a whole warp can keep
// its state in uniform registers.
#pragma once

#include "arch/sm90/attention/page_producer.cuh"
#include "arch/sm90/attention/params.h"
#include "arch/sm90/attention/shared_storage.cuh"

namespace softfuse::sm90 {

template <class Config>
class Loader {
 public:
  SOFTFUSE_DEVICE Loader(const ForwardParams& params, SharedStorage<Config>& shared)
      : params_(params), shared_(shared) {}

  SOFTFUSE_DEVICE void run() {
    hw::prefetch_map(params_.prefill_queries);
    if constexpr (Config::kSource == Source::kTensor) {
      hw::prefetch_map(params_.keys);
      hw::prefetch_map(params_.values);
      for_each_tile([&](const Assignment& work) { load_blocks(work); });
    } else if constexpr (Config::kSource == Source::kPages) {
      for_each_tile([&](const Assignment& work) { load_queries(work); });
    } else {
      params_.pages_take_offsets ? load_fp8_pages<true>() : load_fp8_pages<false>();
    }
  }

 private:
  template <class Load>
  SOFTFUSE_DEVICE void for_each_tile(Load load) {
    shared_.for_each_tile([&](AssignmentWithSinks& work) {
      if (work.has_sinks(params_.problem)) add_sinks(work);
      load(work);
    });
  }

  // The queries' barriers announce them too.
  SOFTFUSE_DEVICE void add_sinks(AssignmentWithSinks& work) const {
    for (int first = 0; first < hw::uniform(work.heads); first += hw::kWarpThreads) {
      const int head = work.first_head + lesser(first + hw::lane(), work.heads - 1);
      work.sinks[first + hw::lane()] = params_.problem.sink(work.sequence.kind, head);
    }
    __syncwarp();
  }

  // Chunks alternate, so that neither ring has free slots while the warp waits for the other.
  template <bool kListsRows>
  SOFTFUSE_DEVICE void load_fp8_pages() {
    auto& narrow = shared_.narrow;
    PageLoader keys(params_, shared_, true, narrow.keys, narrow.rings[true]);
    PageLoader values(params_, shared_, false, narrow.values, narrow.rings[false]);
    tile::Cursor<Config::kShape.fp8_stages> place;
    for_each_tile([&](const Assignment& work) {
#pragma unroll 1
      for (int chunk = 0, end = keys.count_chunks(work); chunk < end; ++chunk, place.advance()) {
        keys.template load_chunk<kListsRows>(work, chunk, end, place);
        if (chunk == 0) load_queries(work);
        values.template load_chunk<kListsRows>(work, chunk, end, place);
      }
    });
    hw::wait_for_all_copies();
  }

  SOFTFUSE_DEVICE void load_blocks(const Assignment& work) {
    const int first = work.blocks - 1;
    for (int block = first; block >= 0; --block) {
      if (block == lesser(first, Config::kBlocksAhead - 1) && hw::elect_lane())
        shared_.wants_work.arrive();
      const tile::RowRun run =
          work.key_run(params_.problem.batch, block_of(work.keys, block, Config::kBlockKeys),
                       Config::kBlockKeys);
      load_next(shared_.keys, shared_.key_ring, cursors_.keys, params_.keys, run, work.key_reuse);
      if (block == first) load_queries(work);
      if constexpr (Config::kIsTf32) {
        load_for_transposers(run, work.key_reuse);
      } else {
        load_next(shared_.values, shared_.value_ring, cursors_.values, params_.values, run,
                  work.key_reuse);
      }
    }
  }

  SOFTFUSE_DEVICE void load_for_transposers(tile::RowRun run, hw::Reuse reuse) {
    auto& values = shared_.values[cursors_.values.slot];
    hw::Barrier& landed = shared_.values_landed[cursors_.values.slot];
    shared_.value_ring.claim(cursors_.values);
    if (hw::elect_lane()) {
      landed.arrive_and_expect(sizeof(values));
      values.start_loading(params_.values, run, landed, reuse);
    }
    __syncwarp();
    cursors_.values.advance();
  }

  SOFTFUSE_DEVICE tile::RowRun query_run(const Assignment& work, int group) const {
    const int first_row = Config::first_row_of(group * hw::kWarpgroupWarps, work.rotation);
    return work.query_run(params_.problem.batch, Config::kRowGroups * hw::kWgmmaRows - first_row);
  }

  SOFTFUSE_DEVICE void load_queries(const Assignment& work) {
#pragma unroll 1
    for (int group = 0; group < Config::kRowGroups; ++group) {
      tile::load_rows(shared_.queries[group][cursors_.queries.slot], work.query_map(params_),
                      query_run(work, group), shared_.query_rings[group].claim(cursors_.queries),
                      hw::Reuse::kOnce);
    }
    cursors_.queries.advance();
  }

  template <class Tile, int kSlots>
  static SOFTFUSE_DEVICE void load_next(Tile (&tiles)[kSlots], tile::Ring<kSlots>& ring,
                                        tile::Cursor<kSlots>& cursor, const CUtensorMap& map,
                                        tile::RowRun run, hw::Reuse reuse) {
    tile::load_rows(tiles[cursor.slot], map, run, ring.claim(cursor), reuse);
    cursor.advance();
  }

  const ForwardParams& params_;
  SharedStorage<Config>& shared_;
  Cursors<Config> cursors_;
};

}  // namespace softfuse::sm90
