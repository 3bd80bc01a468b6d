// A tile of queries or of keys, and the blocks of the other side that it meets.
//
// The queries and the keys are the two sides. Both are cut from their ends, where they are aligned,
// so it is the first tile or block of a sequence that is short. Under a table it is the last.
// Either way, its rows take its last places. Seen from the keys, attention is the same with the
// mask transposed.
#pragma once

#include "ops/attention/backward/params.h"
#include "ops/attention/mask/iterator.h"

namespace softfuse::backward {

enum class Side : uint8_t { kQueries, kKeys };

constexpr Side opposite(Side side) { return side == Side::kKeys ? Side::kQueries : Side::kKeys; }

// On a GPU, the threads of a CTA that hold sums.
inline constexpr int kMaxSummingThreads = 256;

struct alignas(16) Work {
  SOFTFUSE_INLINE bool is_end() const { return heads == 0; }

  // A step of the mainloop is one block of one head. Heads vary fastest.
  SOFTFUSE_INLINE int steps() const { return blocks.count() * heads; }

  SOFTFUSE_INLINE int block_of(int step) const { return blocks[step / heads]; }
  template <bool kLists>
  SOFTFUSE_INLINE int other_head_of(int step) const {
    return first_other_head + step % heads + blocks.visit<kLists>(block_of(step)).head;
  }

  // The keys that the band leaves to one of its rows.
  SOFTFUSE_INLINE Range kept_by(int row) const { return row < 0 ? Range{} : band.row(view, row); }

  // The other side's rows in a block. They lie at its end, and may start before 0.
  template <bool kLists>
  SOFTFUSE_INLINE Range others(int block, int size) const {
    if (blocks.is_listed<kLists>()) return blocks.list[block].rows;
    const int end = view.keys.size() - block * size;
    return {end - size, end};
  }

  // Of the chunk, for a tile of keys.
  template <bool kLists>
  SOFTFUSE_INLINE int query_block(int block, int size) const {
    if (!blocks.is_listed<kLists>()) return first_query_block + block;
    return first_query_block + ceil_div(view.keys.size() - blocks.list[block].rows.end, size);
  }

  SOFTFUSE_INLINE Sequence sequence(Side side) const {
    if (side == Side::kQueries) return view;
    return {view.index, view.keys, view.queries};
  }

  // As the tile sees them: its own side stands as the queries.
  Sequence view;
  Band band;
  Range rows;
  int head = 0;
  int first_other_head = 0;
  int heads = 0;  // Of the other side
  BlocksFromEnd blocks;
  // Those before are dead, and must not be read.
  int first_live_row = 0;
  int first_live_other = 0;

  int outer = 0;              // The sequence's place along its tensors' first axis
  int first_query_block = 0;  // Of its queries
  int split = 0;
  int tile = 0;                     // In the order of fetching
  bool has_references = false;      // Without them, it need not load its rows' references.
  bool may_have_dead_keys = false;  // Among its own, past `first_live_row`
  float ds_scale = 1;
  DropoutHashes dropout{};
  // A long tile may be shared out among `parts` workers, whose sums meet in as many buffers.
  int parts = 1;
  int part = 0;
  int first_buffer = 0;
};

// How the work of a tile of keys is divided among several tiles, whose dK and dV are then added up.
struct Splits {
  int of_heads = 1;    // The last may have fewer heads than the others, but none is empty.
  int of_queries = 1;  // Each is a run of a sequence's query blocks.
};

// Numbers one side's tiles. A head group here is a sequence's tiles for one head and one split. Its
// tiles go longest first and soon after each other, so that they walk their blocks together and
// share them through L2. A section is a run of head groups whose tiles are fetched in turn. The
// last section is wider, to even out the finish.
struct Schedule {
  SOFTFUSE_INLINE const Offsets& own_offsets(const CommonParams& params) const {
    return side == Side::kKeys ? params.chunk.keys : params.chunk.queries;
  }

  // Of the params' chunk.
  SOFTFUSE_INLINE int count_work(const CommonParams& params) const {
    return tiles.first_of(own_offsets(params), params.chunk.size()) * head_groups;
  }

  // Takes one of those, and returns false if it stands for nothing.
  SOFTFUSE_INLINE bool find_work(const CommonParams& params, int work_index, Work& work) const {
    return find_work(params, work_index, params.query_block_rows(), work);
  }

  // A tile of queries may take its keys in blocks of another size than the query blocks'.
  SOFTFUSE_INLINE bool find_work(const CommonParams& params, int work_index, int block_rows,
                                 Work& work) const {
    const int sequences = params.chunk.size();
    const Offsets& own = own_offsets(params);
    int index = 0;
    int head_group = 0;
    if (own.values) {
      index = tiles.sequence_of(own, work_index / head_groups);
      const int first = tiles.first_of(own, index);
      place(work_index - first * head_groups, tiles.first_of(own, index + 1) - first, head_groups,
            index + 1 == sequences, head_group, work.tile);
    } else {
      place(work_index, tiles.first_of(own, 1), head_groups * sequences, true, head_group,
            work.tile);
      index = head_group / head_groups;
      head_group -= index * head_groups;
    }
    take_sequence(params, index, work);
    take_heads(params.problem.group(), head_group, work);
    return take_rows(block_rows, side == Side::kKeys ? params.query_blocks.overhang : 0, work);
  }

  // All that a tile needs of the kernel that prepares the rows, before it loads them.
  SOFTFUSE_INLINE void take_magnitudes(const CommonParams& params, Work& work) const {
    const Magnitudes largest = params.magnitudes_of(
        work.view.index, side == Side::kKeys ? work.head : work.first_other_head);
    work.has_references = largest.reference != 0;
    work.ds_scale = params.scaling.is_for_float16 ? largest.ds_scale() : 1;
  }

  // The next number from the counter.
  SOFTFUSE_INLINE int count_up(const CommonParams& params) const {
    return add_atomically(params.work_counters[static_cast<int>(side)], 1);
  }

  // Hands a worker its next tile. After the last, the work `is_end`. It calls `await_rows()`
  // before it reads anything of the prepared rows.
  SOFTFUSE_INLINE void fetch(const CommonParams& params, int block_rows, Work& work,
                             auto await_rows) const {
    while (true) {
      const int work_index = count_up(params);
      if (work_index >= count_work(params)) break;
      if (!find_work(params, work_index, block_rows, work)) continue;
      await_rows();
      return take_magnitudes(params, work);
    }
    work.heads = 0;
  }

  // Within its sequence.
  SOFTFUSE_INLINE int head_group_of(const Work& work) const {
    return work.head * splits + work.split;
  }

  Side side = Side::kQueries;
  BlockLayout tiles;
  int splits = 1;  // Of both kinds. Those of the queries vary fastest.
  Divisor query_splits;
  int other_heads = 1;  // That a tile meets, at most
  int head_groups = 0;  // In each sequence
  int section = 1;
  int last_section = 0;
  int work_count = 0;      // Of any chunk, at most
  int tiles_per_turn = 1;  // How many tiles a head group gives on its turn

 private:
  SOFTFUSE_INLINE void place(int work_index, int head_group_tiles, int run_head_groups,
                             bool is_last, int& head_group, int& tile) const {
    const int lead = run_head_groups - (is_last ? min(last_section, run_head_groups) : 0);
    const bool is_in_lead = work_index < lead * head_group_tiles;
    const int first = is_in_lead ? work_index / max(head_group_tiles, 1) / section * section : lead;
    const int width = max(is_in_lead ? min(section, lead - first) : run_head_groups - lead, 1);
    const int in_section = work_index - first * head_group_tiles;
    const int first_tile = in_section / (width * tiles_per_turn) * tiles_per_turn;
    const int size = clamp(head_group_tiles - first_tile, 1, tiles_per_turn);
    head_group = first + (in_section - first_tile * width) / size;
    tile = first_tile + (in_section - first_tile * width) % size;
  }

  SOFTFUSE_INLINE void take_sequence(const CommonParams& params, int index, Work& work) const {
    const Sequence sequence = params.sequence(index);
    const Band band = params.problem.mask.band;
    const int first_live_key = band.first_live_key(sequence);
    const bool is_of_keys = side == Side::kKeys;
    work.view = is_of_keys ? Sequence{sequence.index, sequence.keys, sequence.queries} : sequence;
    work.band = is_of_keys ? band.transposed() : band;
    work.first_live_row = is_of_keys ? first_live_key : 0;
    work.first_live_other = is_of_keys ? 0 : first_live_key;
    work.outer = params.problem.batch.outer_index(sequence);
    work.first_query_block = params.query_blocks.first_of(params.chunk.queries, index);
  }

  SOFTFUSE_INLINE void take_heads(int group, int head_group, Work& work) const {
    work.head = head_group / splits;
    work.split = head_group - work.head * splits;
    const int earlier_heads = query_splits.quotient(work.split) * other_heads;
    work.heads = min(other_heads, group - earlier_heads);
    work.first_other_head =
        side == Side::kKeys ? work.head * group + earlier_heads : work.head / group;
  }

  SOFTFUSE_INLINE bool take_rows(int block_rows, int block_overhang, Work& work) const {
    const int length = work.view.queries.size();
    const int tile_rows = tiles.rows.value();
    const int count = tiles.rows.quotient_up(length);
    if (work.tile >= count) return false;
    const auto blocks_of = [&](Range rows) {
      return BlocksFromEnd::visited_by(work.band, work.view, rows, block_rows, block_overhang);
    };
    work.rows = tiles.rows_of(length, side == Side::kKeys ? count - 1 - work.tile : work.tile);
    work.blocks.visited = blocks_of(work.rows);
    const Range before{max(work.rows.begin - tile_rows, 0), work.rows.begin};
    work.blocks.visited_before = side == Side::kKeys && work.tile > 0 ? blocks_of(before) : Range{};
    if (query_splits.value() > 1) [[unlikely]] {
      const Range own =
          intersect(work.blocks.visited,
                    split_of({0, ceil_div(work.view.keys.size(), block_rows)},
                             query_splits.remainder(work.split), query_splits.value(), 1));
      work.blocks.visited = own.is_empty() ? Range{} : own;
    }

    // Missing queries have P = 0 anyway, but missing keys need the mask.
    work.blocks.full = BlocksFromEnd::full_for(work.band, work.view, work.rows, block_rows);
    if (side == Side::kKeys && work.rows.size() < tile_rows) work.blocks.full = {};
    return true;
  }
};

// Throws if there are too many tiles to number.
Schedule make_schedule(const CommonParams& params, Side side, int tile_rows, int workers,
                       Splits splits = {});

}  // namespace softfuse::backward
