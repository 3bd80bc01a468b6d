// The index tensors of a uniform step, and their arithmetic, for the host and the device.
#pragma once

#include "ops/kv_cache/pages.h"

namespace softfuse {

struct StepIndices {
  SOFTFUSE_INLINE int64_t items() const {
    return max(int64_t{sequences} + 1, int64_t{sequences} * new_tokens);
  }

  SOFTFUSE_INLINE void run(int64_t item) const {
    if (item <= sequences) query_offsets[item] = item * queries;
    if (item < sequences) {
      lengths[item] = length_after(item);
      own_pages[item] = item;
    }
    if (item < int64_t{sequences} * new_tokens) {
      slots[item] = slot_of(static_cast<int>(item / new_tokens), item % new_tokens);
    }
  }

  // A length that is wrong stays wrong, so that attention reports it.
  SOFTFUSE_INLINE int64_t length_after(int64_t sequence) const {
    const int64_t before = cached ? cached.load_index(sequence) : cached_by_all;
    return before < 0 || before > capacity ? before : before + new_tokens;
  }

  SOFTFUSE_INLINE int64_t slot_of(int sequence, int64_t new_token) const {
    const int64_t length = length_after(sequence);
    if (length < 0 || length > capacity) return -1;
    const auto key = static_cast<int>(length - new_tokens + new_token);
    const KeyPlace place = pages.ids ? pages.find(sequence, key) : KeyPlace{sequence, key};
    return place.page == kNoPage ? -1 : int64_t{place.page} * pages.page_size.value() + place.slot;
  }

  int sequences = 0;
  int queries = 0;
  int new_tokens = 0;
  int capacity = 0;  // Of a sequence
  View<1> cached;
  int64_t cached_by_all = 0;
  PageTable pages;

  int64_t* query_offsets = nullptr;
  int64_t* lengths = nullptr;
  int64_t* own_pages = nullptr;
  int64_t* slots = nullptr;
};

}  // namespace softfuse
