// The warps that move data: a loader, and for each consumer an adder, which takes its pieces of the
// queries' gradient to their sums.
#pragma once

#include "attention/backward/sm90/fused/shared_storage.cuh"
#include "attention/backward/sm90/scheduler.cuh"

namespace softfuse::backward::fused {

template <class Config>
class Loader {
 public:
  SOFTFUSE_DEVICE Loader(const Params& params, SharedStorage<Config>& shared)
      : params_(params), shared_(shared) {}

  SOFTFUSE_DEVICE void run() {
    shared_.queue.for_each_work([&](const Work& work) {
      const int steps = work.steps();
      if (steps == 0) shared_.queue.ask_for_work();
      for_each_step(work, [&](int step, int block, int head) {
        if (step == greater(steps - kNoticeSteps, 0)) shared_.queue.ask_for_work();
        if (step == 0) prefetch_keys(work);
        load_queries(work, block, head);
        // The last tile's keys are in use until its end.
        if (step == 0) load_keys(work);
      });
    });
  }

 private:
  // The next tile is drawn when this many steps are left to load.
  static constexpr int kNoticeSteps = 2;

  // Calls `use(tile, map)` for this block's operands of one side.
  template <class Both, class Use>
  static SOFTFUSE_DEVICE void for_each_operand(Both& tiles, const SideMaps& maps, Use use) {
    use(tiles.first, Config::kIsPair && hw::rank_in_pair() == 1 ? maps.second : maps.first);
    if constexpr (!Config::kIsPair) use(tiles.second, maps.second);
  }

  SOFTFUSE_DEVICE void prefetch_keys(const Work& work) const {
    for_each_operand(shared_.keys, params_.keys, [&]<class Tile>(Tile&, const CUtensorMap& map) {
      tile::prefetch_rows<Tile>(map, own_run(work, kTileKeys));
    });
  }

  SOFTFUSE_DEVICE void load_keys(const Work& work) {
    hw::Barrier& filled = shared_.key_ring.claim(keys_);
    if (hw::elect_lane()) {
      filled.arrive_and_expect(sizeof(shared_.keys));
      for_each_operand(shared_.keys, params_.keys, [&](auto& tile, const CUtensorMap& map) {
        tile::start_loading(tile, map, own_run(work, kTileKeys), filled, hw::Reuse::kOnce);
      });
    }
    __syncwarp();
    keys_.advance();
  }

  SOFTFUSE_DEVICE void load_queries(const Work& work, int block, int head) {
    auto& stage = shared_.stages[queries_.slot];
    auto& stats = shared_.stats[queries_.slot];
    const tile::RowRun run = other_run(work, block, head, Config::kQueries);
    hw::Barrier& filled = shared_.query_ring.claim(queries_);
    if (hw::elect_lane()) {
      filled.arrive_and_expect(sizeof(stage) + sizeof(stats));
      for_each_operand(stage, params_.queries, [&](auto& tile, const CUtensorMap& map) {
        tile::start_loading(tile, map, run, filled, hw::Reuse::kUsual);
      });
      hw::load_bytes(params_.stats_of(head, work.first_slot + block), sizeof(stats),
                     hw::shared_address(stats), filled);
    }
    __syncwarp();
    queries_.advance();
  }

  const Params& params_;
  SharedStorage<Config>& shared_;
  tile::Cursor<1> keys_;
  tile::Cursor<Config::kShape.stages> queries_;
};

// For the same bits on every run, pieces take their tiles in the order in which those are drawn. A
// block's even pieces go together, and so do its odd ones.
template <class Config>
SOFTFUSE_DEVICE void add_pieces(const Params& params, SharedStorage<Config>& shared, int consumer) {
  tile::Ring<1>& ring = shared.piece_rings[consumer];
  const uint32_t source = hw::shared_address(&shared.pieces[consumer * hw::kWarpgroupWarps]);
  tile::Cursor<1> place;
  shared.queue.for_each_work([&](const Work& work) {
    if (Config::kIsPair && hw::rank_in_pair() == 1) return;
    for_each_step(work, [&](int step, int block, int head) {
      const int first = Config::first_piece(consumer, step);
      const int64_t index = params.sums.piece_index(params, head, work.first_slot + block, 0);
      int& tiles_added = params.sums.tiles_added[index + first];
      const bool follows = work.blocks_before.begin <= block && block < work.blocks_before.end;
      if (params.is_deterministic && follows && hw::elect_lane())
        hw::wait_until_set(tiles_added, work.tile);
      __syncwarp();
#pragma unroll 1
      for (int piece = first; piece < Config::kPieces; piece += kConsumers, place.advance()) {
        ring.wait(place);
        if (hw::elect_lane()) {
          hw::add_floats(params.sums.of_queries + (index + piece) * kPieceFloats, source,
                         kPieceFloats * sizeof(float));
          hw::commit_stores();
          hw::wait_for_stores_to_read();
          ring.emptied(place).arrive();
        }
        __syncwarp();
      }
      if (params.is_deterministic && hw::elect_lane())
        hw::finish_stores_and_set(tiles_added, work.tile + 1);
      __syncwarp();
    });
  });
}

}  // namespace softfuse::backward::fused
