// Numbers a call's tiles, longest first. Each worker starts on the ticket of its own index.
#pragma once

#include "attention/problem.h"
#include "attention/work.h"
#include "math/portable.h"

namespace softfuse {

// A packed batch has a slot for each tile along each sequence. A slot stands for `strips` tickets,
// so a ticket leads to its sequence without a search.
struct alignas(16) Slot {
  Sequence sequence;
  int sequence_first_slot;
};

struct ScheduleHeader {
  int next_ticket;
  int slot_count;
};

struct Schedule {
  SOFTFUSE_INLINE bool has(const AttentionProblem& problem, int ticket) const {
    return ticket < (problem.batch.is_packed() ? header->slot_count * strips : ticket_limit);
  }

  SOFTFUSE_INLINE Work work(const AttentionProblem& problem, int ticket) const {
    const bool packed = problem.batch.is_packed();
    // Dense sequences are all alike, so their strips are ordered together.
    Slot slot{problem.batch.dense_sequence(0), 0};
    if (packed) slot = slots[ticket / strips];
    const TileOrder order(slot.sequence, problem.rule.band, tiling.shape.tokens,
                          packed ? strips : strips * problem.batch.size(), workers);
    const TilePlace place = order[ticket - slot.sequence_first_slot * strips];
    slot.sequence.index += place.strip / strips;
    return tiling.work(slot.sequence, place.strip % strips, place.tile, problem.rule.band);
  }

  int slot_limit() const { return strips == 0 ? 0 : ticket_limit / strips; }

  Tiling tiling;
  int strips = 0;        // In each sequence
  int ticket_limit = 0;  // Exact for a dense batch
  int workers = 0;

  // A packed batch needs both. Without a header, each worker takes every `workers`th ticket.
  ScheduleHeader* header = nullptr;
  Slot* slots = nullptr;
};

// Without its header and slots. Throws if there are too many tiles to number.
Schedule make_schedule(const AttentionProblem& problem, Tiling tiling, int most_workers);

}  // namespace softfuse
