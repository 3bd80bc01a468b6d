// Lists the blocks that a tile of the backward pass visits under a mask that is not a band.
#pragma once

#include "ops/attention/backward/work.h"
#include "ops/attention/mask/key_list.h"

namespace softfuse::backward {

// How many neighbouring tiles of keys walk their blocks together.
inline constexpr int kAlignedTiles = 16;

// For a tile of keys, whose blocks are the query blocks.
template <class Team>
class QueryLister {
 public:
  // The work is as the band left it.
  SOFTFUSE_INLINE QueryLister(const CommonParams& params, const Work& work, int tile_keys)
      : params_(params), work_(work), tile_keys_(tile_keys) {}

  // Returns how many there are. Without a list it only counts them.
  SOFTFUSE_INLINE int list(ListedBlock* list, bool finds_earlier_tiles = false) {
    int count = 0;
    SOFTFUSE_DO_NOT_UNROLL
    for (int head = 0; head < (mask().varies_with_head ? work_.heads : 1); ++head) {
      for_each_candidate([&](int block, bool exists) {
        const Cover cover = exists ? cover_of(block, head, work_.rows) : Cover{};
        const bool is_visited = !cover.keys.is_empty();
        const int place = count + Team::rank(is_visited);
        count += Team::count(is_visited);
        if (!is_visited || list == nullptr) return;
        const bool is_full = cover.is_full && work_.rows.size() == tile_keys_;
        has_full_block_ |= is_full;
        list[place] = {queries_of(block),
                       finds_earlier_tiles ? earlier_tile(block, head) : 0,
                       {static_cast<uint32_t>(head), !is_full}};
      });
    }
    return count;
  }

  SOFTFUSE_INLINE bool has_full_block() const { return Team::vote(has_full_block_) != 0; }

  // Under a sliding mask each tile's blocks start a little later than those of the tile before, so
  // no two would be at the same block at once, and L2 would lose it in between. Such a tile starts
  // where its neighbours do. This repeats the blocks that it skips at the list's end, and returns
  // how many they are.
  SOFTFUSE_INLINE int rotate(ListedBlock* list, int count) const {
    const int shift = ceil_div(tile_keys_, params_.query_block_rows());
    if (count <= shift || work_.rows.begin == 0 || mask().varies_with_head) return 0;
    const Range before{max(work_.rows.begin - tile_keys_, 0), work_.rows.begin};
    uint32_t is_shared = 0;
    for_each_in(Team{}, {0, 2}, [&](int which) {
      const int block = params_.query_blocks.rows.quotient_up(
          work_.view.keys.size() - list[int64_t{which} * shift].rows.end);
      is_shared |= cover_of(block, 0, before).keys.is_empty() ? 0 : 1 << which;
    });
    if (sum_over(Team{}, is_shared) != 0b10) return 0;
    const int skipped = work_.tile % kAlignedTiles * shift % count;
    for_each_in(Team{}, {0, skipped}, [&](int index) { list[count + index] = list[index]; });
    return skipped;
  }

 private:
  SOFTFUSE_INLINE const Mask& mask() const { return params_.problem.mask; }

  // Each lane gets a block of the band, or none. It leaves out whole groups that the spans miss, so
  // that a long sequence of short documents is not searched from end to end for each tile.
  SOFTFUSE_INLINE void for_each_candidate(auto visit) const {
    constexpr int kBlocks = SpanGroup::kQueryBlocks;
    const Range blocks = work_.blocks.visited;
    const int offset = work_.first_query_block;
    const int end = ceil_div(offset + blocks.end, kBlocks);
    SOFTFUSE_DO_NOT_UNROLL
    for (int first = (offset + blocks.begin) / kBlocks; first < end; first += Team::kLanes) {
      const int own = first + Team::lane();
      uint32_t met = Team::vote(
          own < end && (mask().spans.count == 0 || params_.span_groups[own].meets(work_.rows)));
      for (; met != 0; met &= met - 1) {
        for (int done = 0; done < kBlocks; done += Team::kLanes) {
          const int block = (first + lowest_bit(met)) * kBlocks + done + Team::lane() - offset;
          visit(block, blocks.contains(block));
        }
      }
    }
  }

  SOFTFUSE_INLINE Range queries_of(int block) const {
    return params_.query_blocks.rows_of(work_.view.keys.size(), block);
  }

  SOFTFUSE_INLINE Cover under_ranges(int block, Range keys) const {
    const SpanSummary* summary =
        mask().spans.count > 0 ? params_.span_summaries + work_.first_query_block + block : nullptr;
    return mask().under_ranges(work_.sequence(Side::kKeys), queries_of(block), summary, keys);
  }

  SOFTFUSE_INLINE Cover cover_of(int block, int head, Range keys) const {
    return mask().under_tables(work_.view.index, work_.first_other_head + head, queries_of(block),
                               under_ranges(block, keys));
  }

  // It jumps over the keys that the band or the spans drop.
  SOFTFUSE_INLINE int earlier_tile(int block, int head) const {
    for (int end = work_.rows.begin;;) {
      const Range kept = under_ranges(block, {0, end}).keys;
      if (kept.is_empty()) return 0;
      const int between = (work_.rows.begin - kept.end) / tile_keys_;
      end = work_.rows.begin - (between + 1) * tile_keys_;
      if (!cover_of(block, head, {max(end, 0), end + tile_keys_}).keys.is_empty())
        return work_.tile - between;
    }
  }

  const CommonParams& params_;
  const Work& work_;
  int tile_keys_;
  bool has_full_block_ = false;
};

// Of any tile of the schedule, for one head of the other side.
inline int most_blocks(const AttentionProblem& problem, Side side, int tile_rows, int block_rows) {
  if (side == Side::kKeys) return ceil_div(problem.batch.queries.longest(), block_rows);
  const int keys = problem.batch.keys.longest();
  if (!problem.mask.needs_lists()) return ceil_div(keys, block_rows);
  return KeyListShape{block_rows}.most_blocks(problem.mask, tile_rows, keys);
}

inline int64_t list_capacity(const AttentionProblem& problem, const Schedule& schedule,
                             int block_rows) {
  if (!problem.mask.needs_lists()) return 0;
  const bool lists_heads = schedule.side == Side::kKeys && problem.mask.varies_with_head;
  return max<int64_t>(most_blocks(problem, schedule.side, schedule.tiles.rows.value(), block_rows),
                      1) *
             (lists_heads ? schedule.other_heads : 1) +
         int64_t{kAlignedTiles} * ceil_div(schedule.tiles.rows.value(), block_rows);
}

// Puts a list in the place of the work's band.
template <Side kSide, class Team>
SOFTFUSE_INLINE void list_blocks(Team team, const CommonParams& params, const Schedule& schedule,
                                 int block_rows, bool finds_earlier_tiles, ListedBlock* list,
                                 Work& work) {
  const Mask& mask = params.problem.mask;
  int count = 0;
  int first = 0;
  bool may_have_dead_keys = false;
  if constexpr (kSide == Side::kKeys) {
    QueryLister<Team> lister(params, work, schedule.tiles.rows.value());
    count = lister.list(list, finds_earlier_tiles);
    may_have_dead_keys = !lister.has_full_block();
    team.sync();
    // A tile that waits for earlier ones must keep behind them.
    if (!finds_earlier_tiles) first = lister.rotate(list, count);
  } else {
    count = KeyLister<Team>(mask, work.view, work.head, work.rows, {block_rows}, list)
                .list(work.band.kept_by_any(work.view, work.rows));
  }
  team.sync();
  if (team.lane() == 0) {
    work.blocks = {{first, first + count}, {}, {}, list};
    work.may_have_dead_keys = may_have_dead_keys;
    if (work.parts > 1)
      work.blocks.visited = split_of(work.blocks.visited, work.part, work.parts, 1);
    if (mask.varies_with_head) work.heads = 1;
  }
  team.sync();
}

}  // namespace softfuse::backward
