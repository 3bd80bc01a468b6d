// The loader: one warp that keeps the rings of queries, and of keys and values unless they are
// paged, full through TMA. One lane would do, but a whole warp can keep its state in uniform
// registers.
#pragma once

#include "attention/sm90/params.h"
#include "attention/sm90/shared_storage.cuh"

namespace softfuse::sm90 {

template <class Config>
class Loader {
 public:
  SOFTFUSE_DEVICE Loader(const ForwardParams& params, SharedStorage<Config>& shared)
      : params_(params), shared_(shared) {}

  SOFTFUSE_DEVICE void run() {
    hw::prefetch_map(params_.prefill_queries);
    if constexpr (!Config::kIsPaged) {
      hw::prefetch_map(params_.keys);
      hw::prefetch_map(params_.values);
    }
    for (;; cursors_.work.advance()) {
      shared_.work_ring.wait(cursors_.work);
      const Assignment& work = shared_.work[cursors_.work.slot];
      if (work.blocks == 0) return;
      load_tile(work);
      shared_.work_ring.release(cursors_.work);
      __syncwarp();
    }
  }

 private:
  SOFTFUSE_DEVICE void load_tile(const Assignment& work) {
    // Queries come from memory, and a lone slot is free only just before they are needed.
    if constexpr (!Config::kShape.queries_in_registers && Config::kShape.query_stages == 1) {
      for (int group = 0; group < Config::kRowGroups; ++group) {
        tile::prefetch_rows<typename Config::QueryTile>(work.query_map(params_),
                                                        query_run(work, group));
      }
    }
    Config::kIsPaged ? load_queries(work) : load_blocks(work);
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
      load_next(shared_.values, shared_.value_ring, cursors_.values, params_.values, run,
                work.key_reuse);
    }
  }

  SOFTFUSE_DEVICE tile::RowRun query_run(const Assignment& work, int group) const {
    const int first_row = Config::first_row_of(group * hw::kWarpgroupWarps, work.rotation);
    return work.query_run(params_.problem.batch, Config::kRowGroups * hw::kMmaRows - first_row);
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
