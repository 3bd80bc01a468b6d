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
#ifdef __CUDA_ARCH__
    // Without a branch on the type, so that several of these can wait together.
    const auto* const words = reinterpret_cast<const uint32_t*>(entry_of(sequence, key));
    const bool is_wide = ids.dtype == DType::kInt64;
    const uint32_t low = words[0];
    const uint32_t high = words[is_wide ? 1 : 0];
    const int64_t id = is_wide && high != 0 ? kNoPage : int64_t{low};
#else
    const int64_t id = ids.load_index(sequence, page_size.quotient(key));
#endif
    return {0 <= id && id < page_count ? static_cast<int>(id) : kNoPage, page_size.remainder(key)};
  }

  View<2> ids;        // [sequence, entry]
  Divisor page_size;  // 0 where keys are not paged
  int page_count = 0;
};

// real = stored * scale
struct HeadScale {
  SOFTFUSE_INLINE float of(int kv_head) const {
    return per_head ? per_head.load<float>(kv_head) : number;
  }

  View<1> per_head;
  float number = 1;
};

}  // namespace softfuse
