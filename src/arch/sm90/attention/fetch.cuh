// What the tile scheduler of a forward kernel fetches, and works out for the other warps.
#pragma once

#include "arch/cuda/ptx/copy.cuh"
#include "arch/sm90/attention/work_tile.cuh"
#include "arch/sm90/tile/scheduler.cuh"
#include "ops/attention/schedule/find_work.h"

namespace softfuse::sm90 {

using cuda::Worker;

// It is one thread, or a whole warp where tiles list their blocks.
template <class Config, class Shared>
class Fetcher {
 public:
  SOFTFUSE_DEVICE Fetcher(const ForwardParams& params, Shared& shared, Worker worker)
      : params_(params), shared_(shared), worker_(worker) {}

  SOFTFUSE_DEVICE void run(int delay_ns = 0) {
    const Schedule& schedule = params_.schedule;
    cuda::prefetch_parameters<Config>(params_);
    if (!is_static()) await_earlier_kernels();
    if (delay_ns > 0) __nanosleep(delay_ns);

    if constexpr (Config::kLists) {
      if (schedule.lists) return fetch_listed_tiles();
      if (!ptx::elect_one()) return;
    }
    // A loop for each planning, since short tiles feel every instruction that this one fetches.
    constexpr Planning kOther = Config::kIsPaged ? Planning::kEachWorker : Planning::kNone;
    schedule.planning == kOther ? fetch_tiles<kOther>() : fetch_tiles<Planning::kPlanner>();
  }

 private:
  // No other warp touches global memory before it has work, but for warm_up.cuh.
  static SOFTFUSE_DEVICE void await_earlier_kernels() {
    ptx::griddepcontrol_wait();
    ptx::launch_dependents();
  }

  // Its tiles follow from the parameters alone, so the first is found while the kernel before runs.
  SOFTFUSE_DEVICE bool is_static() const {
    return !Config::kIsPaged && !Config::kLists && params_.schedule.plan == nullptr;
  }

  template <Planning kPlanning>
  SOFTFUSE_DEVICE void fetch_tiles() {
    const Schedule& schedule = params_.schedule;
    if constexpr (kPlanning == Planning::kPlanner) {
      // Most likely the first plan entry, which then comes from memory while the plan does.
      ptx::prefetch(&schedule.entries[schedule.entry_index({kPrefills, worker_.index})]);
    }
    const auto fetch_index = [&] {
      __builtin_assume(schedule.planning == kPlanning);
      if (kPlanning == Planning::kNone && is_static()) return advance_statically();
      advance();
    };
    const auto fetch = [&](WorkTile& work) {
      // Again, since the compiler forgets it at the atomic.
      __builtin_assume(schedule.planning == kPlanning);
      if (!find</*kIsListed=*/false>(work)) return false;
      if (work.blocks.count > worker_.segment_blocks) {
        segment_ = work.take_segment(params_, worker_, Config::kBlockKeys, segment_);
      }
      count_empty_columns(work, work.blocks.keys_of<false, Config::kBlockParts>(
                                    work.blocks.count - 1, Config::kBlockKeys));
      if (kPlanning == Planning::kNone && is_static()) await_earlier_kernels();
      return true;
    };
    shared_.scheduler.run(
        fetch,
        [&](const WorkTile& work, uint32_t count, bool is_found) { follow(work, count, is_found); },
        fetch_index);
  }

  SOFTFUSE_DEVICE void fetch_listed_tiles() {
    const bool leads = ptx::lane() == 0;
    const auto fetch = [&](WorkTile& work) {
      if (!__any_sync(ptx::kAllLanes, leads && find</*kIsListed=*/true>(work))) return false;
      __syncwarp();
      const int tile_in_hand =
          worker_.index * Config::kWorkStages + shared_.scheduler.stage_of(work);
      const ListHeader header = work.list_segment<Config>(params_, worker_, tile_in_hand, segment_);
      segment_ = header.rest;
      __syncwarp();
      const uint32_t bits =
          work.blocks.find_partial_bits<Config::kBlockParts>(cuda::Warp{}, header.blocks - 1);
      if (leads) {
        work.blocks.last_partial_bits = bits;
        count_empty_columns(work, header.last_block);
      }
      shared_.scheduler.publish_list();
      return true;
    };
    shared_.scheduler.template run</*kByWarp=*/true>(
        fetch,
        [&](const WorkTile& work, uint32_t count, bool is_found) {
          if (leads) follow(work, count, is_found);
          __syncwarp();
        },
        [&] {
          if (leads) advance();
        });
  }

  SOFTFUSE_DEVICE void advance() {
    if (segment_ == 0)
      work_index_ =
          cuda::fetch_work_index(params_.schedule, work_index_ + params_.schedule.workers);
  }

  SOFTFUSE_DEVICE void advance_statically() {
    if (segment_ > 0) return;
    work_index_ = work_index_ < 0 ? worker_.index
                                  : static_indices_.after(work_index_, params_.schedule.workers);
  }

  template <bool kIsListed>
  SOFTFUSE_DEVICE bool find(WorkTile& work) const {
    if (!find_work<Config::kIsPaged, kIsListed>(params_.schedule, params_.problem, work_index_,
                                                Config::kBlockKeys, work)) {
      work.blocks.count = 0;
      return false;
    }
    complete(work);
    return true;
  }

  static SOFTFUSE_DEVICE void count_empty_columns(WorkTile& work, Range first_part) {
    if constexpr (Config::kSkipsEmptyColumns)
      work.empty_columns = first_part.begin - cuda::first_key_of_part<Config>(first_part);
  }

  SOFTFUSE_DEVICE void follow(const WorkTile& work, uint32_t count, bool is_found) {
    // Stay until the last rows are stored, so that the time limit on waits covers them too.
    if (!is_found && count > 0) shared_.scheduler.await_done(count - 1);
    if (!is_found) return;
    if constexpr (Config::kPrefetchesQueries) prefetch_queries(work);
    if (segment_ == 0) rotation_ = rotation_ + 1 == Config::kRowGroups ? 0 : rotation_ + 1;
  }

  SOFTFUSE_DEVICE void prefetch_queries(const WorkTile& work) const {
    using Tile = typename Config::QueryTile;
#pragma unroll 1
    for (int rows = ptx::kWgmmaRows; rows <= worker_.rows; rows += ptx::kWgmmaRows) {
      const tile::RowRun run = work.query_run(params_.problem.batch, rows);
      for (int panel = 0; panel < Tile::kPanels; ++panel) {
        ptx::tma_prefetch(work.query_map(params_), run.origin(panel * Tile::kPanelColumns));
      }
    }
  }

  SOFTFUSE_DEVICE void complete(WorkTile& work) const {
    work.complete<Config>(params_.problem);
    // Lone tiles need one warpgroup. They rotate, so that one's epilogue does not delay the next.
    const bool is_lone =
        Config::kRowGroups > 1 && work.missing_rows >= (Config::kRowGroups - 1) * ptx::kWgmmaRows;
    // In short sequences every other tile may be lone, and ping-pong would make all wait for it.
    const bool is_brief =
        work.blocks.count <= 2 && work.sequence.queries.size() < 2 * work.shape.tokens;
    work.ping_pongs = !is_lone && !is_brief;
    // Out of the ping-pong, a third warpgroup that has no rows here can start on the next tile too.
    const bool spares_one =
        Config::kRowGroups > 2 && is_brief && work.missing_rows >= ptx::kWgmmaRows;
    work.rotation = is_lone || spares_one ? rotation_ : 0;
    work.has_prefill_shape = work.shape.tokens == params_.schedule.tilings[kPrefills].shape.tokens;
    const bool has_keys_to_itself = work.queries.size() == work.sequence.queries.size() &&
                                    params_.schedule.tilings[kDecodes].group == work.heads;
    // A cache that holds values within its keys is read twice, unless one load serves as both.
    const bool is_read_twice =
        Config::kLoadsValues && params_.problem.k.data == params_.problem.v.data;
    work.key_reuse = !has_keys_to_itself ? ptx::Reuse::kOften
                     : is_read_twice     ? ptx::Reuse::kUsual
                                         : ptx::Reuse::kOnce;
    if constexpr (Config::kIsPaged) {
      // Where the page producers will start.
      const int last_key = work.blocks.keys.end - 1;
      if (last_key >= 0)
        ptx::prefetch(params_.problem.pages.entry_of(work.sequence.index, last_key));
    }
    if constexpr (Config::kIsPaged || Config::kScores == Scores::kBiased) {
      work.first_live_key = params_.problem.mask.band.first_live_key(work.sequence);
    }
  }

  const ForwardParams& params_;
  Shared& shared_;
  Worker worker_;
  int work_index_ = worker_.index - params_.schedule.workers;
  StaticWorkIndices static_indices_;
  int segment_ = 0;
  int rotation_ = 0;
};

}  // namespace softfuse::sm90
