// Prefetches rows a cache line at a time, from inside a GEMM, so that memory works while the core
// does. The processor's own prefetcher does not follow rows that lie far apart.
#pragma once

#include <span>

#include "base/portable.h"

namespace softfuse::cpu {

template <int kMaxRows>
class Prefetcher {
 public:
  // Drops what is left of the last rows. `row_of(i)` is the address of each.
  SOFTFUSE_INLINE void aim(int rows, int row_bytes, auto row_of) {
    for (int row = 0; row < rows; ++row) rows_[row] = row_of(row);
    count_ = rows;
    row_bytes_ = row_bytes;
    next_ = 0;
  }

  SOFTFUSE_INLINE std::span<const std::byte* const> rows() const { return {rows_, rows_ + count_}; }

  // Brings `count` more rows to the second-level cache.
  SOFTFUSE_INLINE void advance(int count) {
    constexpr int kLineBytes = 64;
    for (const int end = min(next_ + count, count_); next_ < end; ++next_) {
      const int offset = static_cast<int>(reinterpret_cast<uintptr_t>(rows_[next_]) % kLineBytes);
      for (int byte = -offset; byte < row_bytes_; byte += kLineBytes)
        __builtin_prefetch(rows_[next_] + byte, 0, 2);
    }
  }

 private:
  const std::byte* rows_[kMaxRows];
  int count_ = 0;
  int row_bytes_ = 0;
  int next_ = 0;
};

}  // namespace softfuse::cpu
