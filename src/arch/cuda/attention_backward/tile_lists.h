// The memory in which tiles list their blocks, and the order in which they are fetched.
//
// Only the device knows how long each tile is under a mask. So two auxiliary kernels count the
// steps of every tile of keys, and sort the last tiles, longest first, to even out the finish. A
// tile that would outlast all the others, such as that of a few keys which every query sees, is
// shared out among several workers.
#pragma once

#include "ops/attention/backward/block_list.h"

namespace softfuse::backward {

struct TilePart {
  // Two CTAs of eight warps, and the scheduler.
  static constexpr int kArrivals = 17;

  int work_index;
  int part;
  int parts;
  int arrivals[kArrivals];  // In a tile's first part: how many parts each has finished
};

// It starts as zeros.
struct TileLoad {
  static constexpr int kClasses = 62;

  // Two for each power of two.
  SOFTFUSE_INLINE static int class_of(int steps) {
    if (steps < 2) return steps;
    return 2 * highest_bit(steps) + (steps >> (highest_bit(steps) - 1) & 1);
  }

  SOFTFUSE_INLINE static int least_steps(int of_class) {
    return of_class < 2 ? of_class : (2 + of_class % 2) << (of_class / 2 - 1);
  }

  unsigned long long steps;
  int class_tiles[kClasses];
  int parts;  // Of all the tiles that are shared out. They are fetched first.
};

struct TileLists {
  // Shorter parts would cost more to add up than they save.
  static constexpr int kLeastPartSteps = 32;
  static constexpr int kMaxPartsPerWorker = 2;

  // By a team. After the last tile, the work `is_end`.
  template <Side kSide>
  SOFTFUSE_INLINE void fetch(auto team, const CommonParams& params, const Schedule& schedule,
                             int block_rows, int tile_in_hand, Work& work) const {
    if (team.lane() == 0) find_tile(params, schedule, block_rows, work);
    team.sync();
    if (capacity == 0 || work.is_end()) return;
    list_blocks<kSide>(team, params, schedule, block_rows, finds_earlier_tiles,
                       blocks + tile_in_hand * capacity, work);
  }

  ListedBlock* blocks = nullptr;
  int64_t capacity = 0;  // For each tile that a worker holds; 0 under a band
  int workers = 0;
  bool finds_earlier_tiles = false;
  // If the tiles are sorted.
  TileLoad* load = nullptr;
  int* steps = nullptr;  // For each work index
  int* order = nullptr;  // Work indices, with -1 for those that are shared out
  TilePart* parts = nullptr;

 private:
  SOFTFUSE_INLINE void find_tile(const CommonParams& params, const Schedule& schedule,
                                 int block_rows, Work& work) const {
    const int shared = load != nullptr ? load->parts : 0;
    work.blocks.list = nullptr;
    work.may_have_dead_keys = false;
    while (true) {
      int index = schedule.count_up(params);
      if (index - shared >= schedule.count_work(params)) break;
      work.parts = 1;
      if (index < shared) {
        work.parts = parts[index].parts;
        work.part = parts[index].part;
        work.first_buffer = index - work.part;
        index = parts[index].work_index;
      } else if (load != nullptr) {
        index = order[index - shared];
      }
      if (index < 0 || !schedule.find_work(params, index, block_rows, work)) continue;
      if (params.problem.dropout) work.dropout = params.problem.dropout.hashes_of(work.view.index);
      return schedule.take_magnitudes(params, work);
    }
    work.heads = 0;
  }
};

// Fills in the order, for the params' chunk.
void sort_tiles(const CommonParams& params, const Schedule& schedule, const TileLists& lists,
                void* stream);

}  // namespace softfuse::backward
