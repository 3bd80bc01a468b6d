// Numbers a call's work, longest first. Each worker starts on the ticket of its own index.
//
// A dense batch with enough tiles needs nothing but arithmetic. Any other is planned from its real
// lengths by planner.h, into two queues: decodes, which are bound by memory, and prefills, which
// are bound by arithmetic. Tickets alternate between them, so that both run at once. A short paged
// call of one sequence is planned by each worker for itself, in find_work.h.
#pragma once

#include <cstdint>

#include "base/portable.h"
#include "ops/attention/partials.h"
#include "ops/attention/problem.h"
#include "ops/attention/schedule/work.h"

namespace softfuse {

// A decode is a sequence whose queries fit one tile together with their whole group of heads.
enum Queue : uint8_t { kPrefills, kDecodes, kQueues };

// One tile along a sequence, for one piece of its keys. A slot stands for a ticket in each strip,
// so a ticket leads to its sequence without a search.
struct alignas(16) Slot {
  Sequence sequence;
  int first_slot;  // Of the sequence, within its queue
  int tiles;
  int pieces;
  int first_partial_row;
};

struct alignas(16) Plan {
  int tickets[kQueues];
  int first_decode_slot;
  int split_queries;
  int next_ticket;  // This alone changes while the work is done.
};

struct QueuePlace {
  Queue queue;
  int ticket;
};

// Spreads the prefills evenly among the decodes, but for the last of those: being short, they even
// out the finish.
SOFTFUSE_INLINE QueuePlace interleave(int ticket, int prefills, int decodes) {
  if (decodes == 0) return {kPrefills, ticket};
  const int mixed = prefills + (decodes - decodes / 8);
  if (prefills == 0 || ticket >= mixed) return {kDecodes, ticket - prefills};
  const int64_t scaled = int64_t{ticket} * prefills;
  const auto prefills_before = static_cast<int>(scaled / mixed);
  if (scaled + prefills >= int64_t{prefills_before + 1} * mixed)
    return {kPrefills, prefills_before};
  return {kDecodes, ticket - prefills_before};
}

// What a ticket stands for.
struct Lot {
  Slot slot;
  QueuePlace place;
};

// Who works out the slots.
enum class Planning : uint8_t { kNone, kPlanner, kEachWorker };

struct Schedule {
  SOFTFUSE_INLINE bool has_slots() const { return planning != Planning::kNone; }

  // False if the ticket is past the last. Not for `Planning::kEachWorker`.
  SOFTFUSE_INLINE bool look_up(const AttentionProblem& problem, int ticket, Lot& lot) const {
    if (!has_slots()) {
      lot = {{problem.batch.dense_sequence(0), 0, 0, 1, 0}, {kPrefills, ticket}};
      return ticket < ticket_limit;
    }
    const int prefills = plan->tickets[kPrefills];
    const int decodes = plan->tickets[kDecodes];
    const int first_decode_slot = plan->first_decode_slot;
    if (ticket >= prefills + decodes) return false;
    lot.place = interleave(ticket, prefills, decodes);
    lot.slot = slots[slot_index(lot.place) + (lot.place.queue == kDecodes ? first_decode_slot : 0)];
    return true;
  }

  // It writes in place, since a kernel's scheduler has too few registers to hold a Work.
  SOFTFUSE_INLINE void fill_work(const AttentionProblem& problem, const Lot& lot,
                                 int keys_per_block, Work& work) const {
    auto [slot, place] = lot;
    int piece = 0;
    if (slot.pieces > 1) {
      const int index = slot_index(place) - slot.first_slot;
      piece = slot.tiles == 1 ? index : index / slot.tiles;
      slot.first_slot += piece * slot.tiles;
    }

    const Tiling& tiling = tilings[place.queue];
    const Band band = problem.rule.band;
    TilePlace tile{place.ticket - slot.first_slot * tiling.strips.value(), 0};
    if (place.queue == kPrefills) {
      // Dense sequences are all alike, so their strips are ordered together.
      const int strips = tiling.strips.value() * (has_slots() ? 1 : problem.batch.size());
      tile = TileOrder(slot.sequence, band, tiling.tiles_along(slot.sequence), strips,
                       workers)[tile.strip];
      if (!has_slots()) {
        slot.sequence.index = tiling.strips.quotient(tile.strip);
        tile.strip = tiling.strips.remainder(tile.strip);
      }
    }

    tiling.place_rows(work, slot.sequence, tile);
    // Partial rows lie as [query, piece, head].
    work.is_partial = slot.pieces > 1;
    if (work.is_partial) {
      const int run = work.queries.begin * slot.pieces + piece;
      work.partial = {slot.first_partial_row + run * problem.heads + work.first_head,
                      slot.pieces * problem.heads};
    }
    Range keys =
        band.visible_to_any(slot.sequence.positions(work.queries), slot.sequence.keys.size());
    keys.begin &= -key_alignment;
    work.take_keys(keys, piece, slot.pieces, band, keys_per_block);
  }

  // Within its queue.
  SOFTFUSE_INLINE int slot_index(QueuePlace place) const {
    return tilings[place.queue].strips.quotient(place.ticket);
  }

  // Without a counter. Where some tiles are short, the workers shift by one in each round, or a few
  // could get all of those. Otherwise neighbours stay together, and share their keys in L2.
  SOFTFUSE_INLINE int ticket_after(int ticket) const {
    if (!has_short_tiles) return ticket + workers;
    return ticket + 1 + ((ticket + 1) % workers == 0 ? 0 : workers);
  }

  Tiling tilings[kQueues];
  Divisor block_keys;
  int key_alignment = 1;
  int workers = 0;
  int ticket_limit = 0;  // Exact without slots
  Planning planning = Planning::kNone;
  bool has_short_tiles = false;
  int split_row_limit = 0;  // 0 if keys are never split

  // In the workspace.
  Plan* plan = nullptr;
  Slot* slots = nullptr;
  SplitQuery* split_queries = nullptr;
  Partials partials;
};

}  // namespace softfuse
