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
      for (int consumer = 0; consumer < Config::kConsumers; ++consumer) {
        tile::prefetch_rows<typename Config::QueryTile>(query_map(work), query_run(work, consumer));
      }
    }
    Config::kIsPaged ? load_queries(work) : load_blocks(work);
  }

  SOFTFUSE_DEVICE void load_blocks(const Assignment& work) {
    const int first = work.blocks - 1;
    for (int block = first; block >= 0; --block) {
      if (block == lesser(first, Config::kBlocksAhead - 1) && hw::elect_lane())
        shared_.wants_work.arrive();
      const tile::RowRun run = key_run(work, block);
      load_next(shared_.keys, shared_.key_ring, cursors_.keys, params_.keys, run, work.key_reuse);
      if (block == first) load_queries(work);
      load_next(shared_.values, shared_.value_ring, cursors_.values, params_.values, run,
                work.key_reuse);
    }
  }

  SOFTFUSE_DEVICE const CUtensorMap& query_map(const Assignment& work) const {
    return work.has_prefill_shape ? params_.prefill_queries : params_.decode_queries;
  }

  SOFTFUSE_DEVICE tile::RowRun query_run(const Assignment& work, int consumer) const {
    const int first = work.sequence.queries.begin;
    const int rows_from_end = Config::kConsumers * hw::kMmaRows -
                              Config::first_row_of(consumer * hw::kWarpgroupWarps, work.rotation);
    return {params_.problem.batch.outer_index(work.sequence),
            {first + work.queries.begin, first + work.queries.end},
            work.first_head,
            rows_from_end >> work.shape.heads_log2};
  }

  SOFTFUSE_DEVICE tile::RowRun key_run(const Assignment& work, int block) const {
    const Range keys = block_of(work.keys, block, Config::kBlockKeys);
    const int first = work.sequence.keys.begin;
    return {params_.problem.batch.outer_index(work.sequence),
            {first + keys.begin, first + keys.end},
            work.kv_head,
            Config::kBlockKeys};
  }

  SOFTFUSE_DEVICE void load_queries(const Assignment& work) {
#pragma unroll 1
    for (int consumer = 0; consumer < Config::kConsumers; ++consumer) {
      tile::load_rows(shared_.queries[consumer][cursors_.queries.slot], query_map(work),
                      query_run(work, consumer),
                      shared_.query_rings[consumer].claim(cursors_.queries), hw::Reuse::kOnce);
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
