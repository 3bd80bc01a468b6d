// Where a paged cache keeps a sequence's keys, and the scales of its FP8 form.
#pragma once

#include <cstdint>

#include "math/portable.h"
#include "math/view.h"

namespace softfuse {

// A key's place, as the table has it. The page id stays in halves until it is used, since widening
// it would make a GPU wait for the load at once.
struct KeyPlace {
  uint32_t page = 0;
  uint32_t page_high = 0;
  int slot = 0;
};

struct PageTable {
  SOFTFUSE_INLINE explicit operator bool() const { return page_size > 0; }

  SOFTFUSE_INLINE KeyPlace find(int sequence, int key) const {
    const uint32_t entry = static_cast<uint32_t>(key) / static_cast<uint32_t>(page_size);
    const auto* halves = &ids.element<uint32_t>(sequence, entry);
    return {halves[0], ids.dtype == DType::kInt64 ? halves[1] : 0,
            key - static_cast<int>(entry) * page_size};
  }

  SOFTFUSE_INLINE bool holds(KeyPlace place) const {
    return place.page_high == 0 && place.page < static_cast<uint32_t>(page_count);
  }

  View<2> ids;        // [sequence, entry]
  int page_size = 0;  // 0 where keys are not paged
  int page_count = 0;
};

// real = stored * scale
struct HeadScale {
  SOFTFUSE_INLINE float of(int kv_head) const {
    return per_head ? per_head.element<float>(kv_head) : number;
  }

  View<1> per_head;
  float number = 1;
};

}  // namespace softfuse
