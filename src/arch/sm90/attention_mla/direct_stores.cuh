// Stands in for `tile::Staging` where shared memory is full: each thread writes its own values.
#pragma once

#include "arch/cuda/tile/store.cuh"

namespace softfuse::sm90::mla {

template <int kColumns>
class DirectStores {
 public:
  static constexpr int kWidth = kColumns;

  SOFTFUSE_DEVICE void fill(const tile::Accumulator<kColumns>& source, int /*first*/,
                            const float (&factors)[tile::kThreadRows], auto pack) {
#pragma unroll
    for (int i = 0; i < source.kCount; i += 2) {
      const float factor = factors[element_row(i)];
      pairs_[i / 2] = pack(source.values[i] * factor, source.values[i + 1] * factor);
    }
  }

  SOFTFUSE_DEVICE void copy(int /*first_row*/, int columns, bool is_fp8, bool is_vectorized,
                            int64_t stride_bytes, std::byte* own_row) const {
    const int first = fragment_first_column(ptx::lane());
#pragma unroll
    for (int own = 0; own < tile::kThreadRows; ++own) {
      std::byte* address = tile::address_of_row(own_row, fragment_row(ptx::lane(), own));
      const int count = address == nullptr ? 0 : columns - first;
      address += first * stride_bytes;
      if (is_vectorized && !is_fp8) {
        for_each_pair(own, [&](int column, uint32_t pair) {
          if (column < count) reinterpret_cast<uint32_t*>(address)[column / 2] = pair;
        });
        continue;
      }
      for_each_pair(own, [&](int column, uint32_t pair) {
        for (int half = 0; half < 2 && column + half < count; ++half) {
          std::byte* const place = address + half * stride_bytes;
          if (is_fp8) *reinterpret_cast<uint8_t*>(place) = pair >> 16 * half;
          if (!is_fp8) *reinterpret_cast<uint16_t*>(place) = pair >> 16 * half;
        }
        address += 8 * stride_bytes;
      });
    }
    __syncwarp();
  }

 private:
  SOFTFUSE_DEVICE void for_each_pair(int own, auto use) const {
#pragma unroll
    for (int i = 2 * own; i < kColumns / 2; i += 4) use(element_column(i), pairs_[i / 2]);
  }

  uint32_t pairs_[kColumns / 4];
};

}  // namespace softfuse::sm90::mla
