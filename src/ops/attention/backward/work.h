// A tile of queries or of keys, and the blocks of the other side that it meets.
//
// Both sides are cut from their ends, where they are aligned, so it is the first tile or block of a
// sequence that is short. Seen from the keys, attention is the same with the band turned round.
#pragma once

#include <cstdint>

#include "ops/attention/backward/params.h"

namespace softfuse::backward {

enum class Side : uint8_t { kQueries, kKeys };

constexpr Side opposite(Side side) { return side == Side::kKeys ? Side::kQueries : Side::kKeys; }

// On a GPU, the threads of a block that hold sums.
inline constexpr int kMostSummingThreads = 256;

struct alignas(16) Work {
  SOFTFUSE_INLINE bool is_end() const { return heads == 0; }

  // A step is one block of one head. Heads vary fastest.
  SOFTFUSE_INLINE int steps() const { return blocks.size() * heads; }

  // The other side's rows that one of the tile's sees.
  SOFTFUSE_INLINE Range visible(int row) const {
    return row < 0 ? Range{} : band.visible(view.position(row), view.keys.size());
  }

  // It starts before 0 if it is short.
  SOFTFUSE_INLINE Range block(int index, int size) const {
    const int end = view.keys.size() - index * size;
    return {end - size, end};
  }

  SOFTFUSE_INLINE bool needs_mask(int block) const {
    return block < unmasked_blocks.begin || block >= unmasked_blocks.end;
  }

  // As the tile sees them: its own side stands as the queries.
  Sequence view;
  Band band;

  Range rows;
  int head = 0;
  int first_other_head = 0;
  int heads = 0;  // Of the other side
  Range blocks;
  Range unmasked_blocks;
  // Those before are dead, and must not be read.
  int first_live_row = 0;
  int first_live_other = 0;

  int outer = 0;       // The sequence's place along its tensors' first axis
  int first_slot = 0;  // Of its queries
  int split = 0;
  int tile = 0;                 // In the order of drawing
  Range blocks_before;          // Those of the tile drawn before
  bool has_references = false;  // Without them, it need not load its rows' references.
  float ds_scale = 1;
};

// Numbers one side's tiles. A strip is a sequence's tiles for one head, and one split of the heads
// that it meets. Its tiles go longest first and soon after each other, so that they walk their
// blocks together and share them through L2. A section is a run of strips whose tiles are drawn in
// turn. The last section is wider, to even out the finish.
struct Schedule {
  SOFTFUSE_INLINE const Offsets& own_offsets(const Job& job) const {
    return side == Side::kKeys ? job.chunk.keys : job.chunk.queries;
  }

  // Of the job's chunk.
  SOFTFUSE_INLINE int count_tickets(const Job& job) const {
    return tiles.first_of(own_offsets(job), job.chunk.size()) * strips;
  }

  // Takes one of those, and returns false if it stands for nothing.
  SOFTFUSE_INLINE bool find_work(const Job& job, int ticket, Work& work) const {
    return find_work(job, ticket, job.slot_rows(), work);
  }

  // A tile of queries may take its keys in blocks of another size than the slots'.
  SOFTFUSE_INLINE bool find_work(const Job& job, int ticket, int block_rows, Work& work) const {
    const int sequences = job.chunk.size();
    const Offsets& own = own_offsets(job);
    int index = 0;
    int strip = 0;
    if (own.values) {
      index = tiles.sequence_of(own, ticket / strips);
      const int first = tiles.first_of(own, index);
      place(ticket - first * strips, tiles.first_of(own, index + 1) - first, strips,
            index + 1 == sequences, strip, work.tile);
    } else {
      place(ticket, tiles.first_of(own, 1), strips * sequences, true, strip, work.tile);
      index = strip / strips;
      strip -= index * strips;
    }
    take_sequence(job, index, work);
    take_heads(job.problem.group(), strip, work);
    const Magnitudes largest =
        job.magnitudes_of(work.view.index, side == Side::kKeys ? work.head : work.first_other_head);
    work.has_references = largest.reference != 0;
    work.ds_scale = job.scaling.is_for_float16 ? largest.ds_scale() : 1;
    return take_rows(block_rows, work);
  }

  // Within its sequence.
  SOFTFUSE_INLINE int strip_of(const Work& work) const { return work.head * splits + work.split; }

  Side side = Side::kQueries;
  Slots tiles;
  int splits = 1;  // It divides the group.
  int strips = 0;  // In each sequence
  int section = 1;
  int last_section = 0;
  int tickets = 0;  // Of any chunk, at most
  int bunch = 1;    // How many tiles a strip gives on its turn

 private:
  SOFTFUSE_INLINE void place(int ticket, int strip_tiles, int run_strips, bool is_last, int& strip,
                             int& tile) const {
    const int lead = run_strips - (is_last ? lesser(last_section, run_strips) : 0);
    const bool is_in_lead = ticket < lead * strip_tiles;
    const int first = is_in_lead ? ticket / greater(strip_tiles, 1) / section * section : lead;
    const int width = greater(is_in_lead ? lesser(section, lead - first) : run_strips - lead, 1);
    const int in_section = ticket - first * strip_tiles;
    const int first_tile = in_section / (width * bunch) * bunch;
    const int size = clamped(strip_tiles - first_tile, 1, bunch);
    strip = first + (in_section - first_tile * width) / size;
    tile = first_tile + (in_section - first_tile * width) % size;
  }

  SOFTFUSE_INLINE void take_sequence(const Job& job, int index, Work& work) const {
    const Sequence sequence = job.sequence(index);
    const Band band = job.problem.rule.band;
    const int first_live_key = band.visible(sequence.position(0), 0).begin;
    const bool is_of_keys = side == Side::kKeys;
    work.view = is_of_keys ? Sequence{sequence.index, sequence.keys, sequence.queries} : sequence;
    work.band = is_of_keys ? Band{band.right, band.left} : band;
    work.first_live_row = is_of_keys ? first_live_key : 0;
    work.first_live_other = is_of_keys ? 0 : first_live_key;
    work.outer = job.problem.batch.outer_index(sequence);
    work.first_slot = job.slots.first_of(job.chunk.queries, index);
  }

  SOFTFUSE_INLINE void take_heads(int group, int strip, Work& work) const {
    work.head = strip / splits;
    work.split = strip - work.head * splits;
    work.heads = side == Side::kKeys ? group / splits : 1;
    work.first_other_head = side == Side::kKeys ? strip * work.heads : work.head / group;
  }

  SOFTFUSE_INLINE bool take_rows(int block_rows, Work& work) const {
    const int length = work.view.queries.size();
    const int others = work.view.keys.size();
    const int tile_rows = tiles.rows.value();
    const int count = tiles.rows.quotient_up(length);
    if (work.tile >= count) return false;
    const auto blocks_of = [&](int end) {
      const Range seen =
          work.band.visible_to_any(work.view.positions({greater(end - tile_rows, 0), end}), others);
      if (seen.size() <= 0) return Range{};
      return Range{(others - seen.end) / block_rows, ceil_div(others - seen.begin, block_rows)};
    };
    const int end = length - (side == Side::kKeys ? count - 1 - work.tile : work.tile) * tile_rows;
    work.rows = {greater(end - tile_rows, 0), end};
    work.blocks = blocks_of(end);
    work.blocks_before =
        side == Side::kKeys && work.tile > 0 ? blocks_of(end - tile_rows) : Range{};

    // Missing queries have no weight anyway, but missing keys would.
    const Range common = work.band.visible_to_all(work.view.positions(work.rows), others);
    work.unmasked_blocks = {ceil_div(others - common.end, block_rows),
                            (others - common.begin) / block_rows};
    if (side == Side::kKeys && end < tile_rows) work.unmasked_blocks = {};
    return true;
  }
};

// Throws if there are too many tiles to number.
Schedule make_schedule(const Job& job, Side side, int tile_rows, int workers, int splits = 1);

}  // namespace softfuse::backward
