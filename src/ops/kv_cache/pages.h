// Where a paged cache keeps a sequence's keys, and the scales of its FP8 form.
#pragma once

#include "base/divisor.h"
#include "base/view.h"

namespace softfuse {

// TMA fills a box on this page with zeros, since it lies outside the cache.
inline constexpr int kNoPage = -1;

struct alignas(8) KeyPlace {
  int page;
  int slot;
};

struct PageTable {
  SOFTFUSE_INLINE explicit operator bool() const { return page_size.value() > 0; }

  SOFTFUSE_INLINE const std::byte* entry_of(int sequence, int key) const {
    return ids.at(sequence, page_size.quotient(key));
  }

  // On kNoPage if the table's entry is not a page of the cache.
  SOFTFUSE_INLINE KeyPlace find(int sequence, int key) const {
#ifdef SOFTFUSE_ON_GPU
    // Without a branch on the type, so that several of these can wait together.
    const auto* const words = reinterpret_cast<const uint32_t*>(entry_of(sequence, key));
    const bool is_wide = ids.dtype == DType::kInt64;
    const uint32_t low = words[0];
    const uint32_t last = words[is_wide ? 1 : 0];
    const uint32_t high = is_wide ? last : 0;
#else
    const uint64_t entry = ids.load_index(sequence, page_size.quotient(key));
    const auto low = static_cast<uint32_t>(entry);
    const auto high = static_cast<uint32_t>(entry >> 32);
#endif
    const uint32_t first_slot = min(high, last_first_slot);
    const bool is_in_cache = low < static_cast<uint32_t>(page_count) && first_slot == high;
    return {is_in_cache ? static_cast<int>(low) : kNoPage,
            static_cast<int>(first_slot) + page_size.remainder(key)};
  }

  SOFTFUSE_INLINE int last_slot() const {
    return static_cast<int>(last_first_slot) + page_size.value() - 1;
  }

  View<2> ids;        // [sequence, entry]
  Divisor page_size;  // 0 where keys are not paged
  int page_count = 0;
  // For `key_indices` an entry is a `KeyPlace`, so it starts a page of one key at any slot. In a
  // caller's table the slot is the high word of an id, which must be 0.
  uint32_t last_first_slot = 0;
};

// real = stored * scale
struct HeadScale {
  SOFTFUSE_INLINE float of(int kv_head) const {
    return per_head ? per_head.load<float>(kv_head) : number;
  }

  View<1> per_head;
  float number = 1;
};

// The same, with a scale for each group of a row's columns.
struct TokenScales {
  SOFTFUSE_INLINE explicit operator bool() const { return group_columns.value() > 0; }

  SOFTFUSE_INLINE std::byte* at(KeyPlace place, int kv_head, int column) const {
    return values.at(place.page, place.slot, kv_head, group_columns.quotient(column));
  }

  View<4> values;  // [page, slot, head, group]
  Divisor group_columns;
};

// An FP8 cache with scales for each token. Its rows may end in columns that are not quantised.
struct ScaledRows {
  TokenScales scales;
  int fp8_columns = 0;
  View<4> rope;
};

}  // namespace softfuse
