// A warp's way from an accumulator to global memory, through a shared tile of its own.
#pragma once

#include "arch/cuda/tile/fragment.cuh"

namespace softfuse::tile {

// How a warp fills its tile where no copy reads it in the background.
struct ThreadStores {
  SOFTFUSE_DEVICE static void wait_until_sent() { __syncwarp(); }

  // 16 columns, from `byte` on.
  SOFTFUSE_DEVICE static void put(std::byte* tile, int byte, const uint32_t (&pairs)[4]) {
#pragma unroll
    for (int pair = 0; pair < 4; ++pair) {
      const int own = byte / 2 + element_column(2 * pair) + fragment_first_column(ptx::lane());
      const int offset = swizzled_offset(kWarpRows, fragment_row(ptx::lane(), pair % 2), 2 * own);
      *reinterpret_cast<uint32_t*>(tile + offset) = pairs[pair];
    }
  }
};

// The row whose address this lane works out for `Staging::copy`.
SOFTFUSE_DEVICE int lane_row() { return ptx::opaque(ptx::lane()) % kWarpRows; }

// Any row's address, from each lane's for its `lane_row()`.
SOFTFUSE_DEVICE std::byte* address_of_row(std::byte* own_row, int row) {
  return reinterpret_cast<std::byte*>(
      __shfl_sync(ptx::kAllLanes, reinterpret_cast<uintptr_t>(own_row), row));
}

// All calls are made by the whole warp.
template <class Element, int kColumns, class Stores = ThreadStores>
class alignas(kSwizzleAtomBytes) Staging : public Stores {
 public:
  static constexpr int kWidth = kColumns;

  // Takes up to `kColumns` columns from `first`, and multiplies each row by its factor. `pack`
  // narrows two values to the halves of a word.
  template <int kSourceColumns>
  SOFTFUSE_DEVICE void fill(const Accumulator<kSourceColumns>& source, int first,
                            const float (&factors)[kThreadRows], auto pack) {
    Stores::wait_until_sent();
#pragma unroll
    for (int column = 0; column < kColumns; column += 16) {
      if (first + column >= kSourceColumns) break;
      uint32_t pairs[4];
#pragma unroll
      for (int pair = 0; pair < 4; ++pair) {
        const int i = (first + column) / 2 + 2 * pair;
        const float factor = factors[element_row(i)];
        pairs[pair] = pack(source.values[i] * factor, source.values[i + 1] * factor);
      }
      Stores::put(bytes_, column * sizeof(Element), pairs);
    }
  }

  // Writes the rows from `first_row`, to any strides. `own_row` is where the first staged column of
  // `lane_row()` belongs, or null to skip it. With `is_fp8`, only the low byte of each half is
  // written.
  SOFTFUSE_DEVICE void copy(int first_row, int columns, bool is_fp8, bool is_vectorized,
                            int64_t stride_bytes, std::byte* own_row) const {
    constexpr int kVecColumns = sizeof(uint4) / sizeof(Element);
    constexpr int kRowVecs = kColumns / kVecColumns;
    constexpr int kStepRows = ptx::kWarpThreads / kRowVecs;
    const int lane = ptx::opaque(ptx::lane());
    const int column = lane % kRowVecs * kVecColumns;
    // `use(vector, where it belongs, how many columns there are from it on)`
    const auto take = [&](int first, auto use) {
      const int row = first + lane / kRowVecs;
      std::byte* const start = address_of_row(own_row, row);
      use(bytes_ + swizzled_offset(kWarpRows, row, column * sizeof(Element)),
          start + column * stride_bytes,
          row >= first_row && start != nullptr ? columns - column : 0);
    };
    __syncwarp();
    // All lanes take every step: after a divergent loop, the compiler would no longer trust the
    // main loop's values to be uniform.
    if (is_vectorized) {
      constexpr int kRowsAtOnce = max(4, kStepRows);
#pragma unroll 1
      for (int first = first_row & -kRowsAtOnce; first < kWarpRows; first += kRowsAtOnce) {
#pragma unroll
        for (int step = 0; step < kRowsAtOnce; step += kStepRows) {
          take(first + step, [&](const std::byte* vec, std::byte* address, int count) {
            const uint4 values = *reinterpret_cast<const uint4*>(vec);
            const uint2 bytes{__byte_perm(values.x, values.y, 0x6420),
                              __byte_perm(values.z, values.w, 0x6420)};
            if (count > 0 && !is_fp8) __stcs(reinterpret_cast<uint4*>(address), values);
            if (count > 0 && is_fp8) __stcs(reinterpret_cast<uint2*>(address), bytes);
          });
        }
      }
      return;
    }
#pragma unroll 1
    for (int first = first_row & -kStepRows; first < kWarpRows; first += kStepRows) {
      take(first, [&](const std::byte* vec, std::byte* address, int count) {
#pragma unroll 1
        for (int i = 0; i < kVecColumns; ++i) {
          const uint16_t value = reinterpret_cast<const uint16_t*>(vec)[i];
          std::byte* const place = address + i * stride_bytes;
          if (i < count && !is_fp8) __stcs(reinterpret_cast<uint16_t*>(place), value);
          if (i < count && is_fp8)
            __stcs(reinterpret_cast<uint8_t*>(place), static_cast<uint8_t>(value));
        }
      });
    }
  }

  // The same for aligned vectors, in rows that are `pitch` bytes apart from `first` on. All its
  // loads wait together.
  SOFTFUSE_DEVICE void copy_vectors(int first_row, int columns, std::byte* first,
                                    int64_t pitch) const {
    constexpr int kRowVecs = kColumns * sizeof(Element) / sizeof(uint4);
    constexpr int kStepRows = ptx::kWarpThreads / kRowVecs;
    const int row = ptx::lane() / kRowVecs;
    const int byte = ptx::lane() % kRowVecs * sizeof(uint4);
    const int least_row = byte < columns * int{sizeof(Element)} ? first_row : kWarpRows;
    __syncwarp();
    uint4 vecs[kWarpRows / kStepRows];
#pragma unroll
    for (int step = 0; step < kWarpRows; step += kStepRows) {
      vecs[step / kStepRows] =
          *reinterpret_cast<const uint4*>(bytes_ + swizzled_offset(kWarpRows, row + step, byte));
    }
    std::byte* address = first + row * pitch + byte;
#pragma unroll
    for (int step = 0; step < kWarpRows; step += kStepRows, address += kStepRows * pitch) {
      if (row + step >= least_row)
        __stcs(reinterpret_cast<uint4*>(address), vecs[step / kStepRows]);
    }
  }

 protected:
  std::byte bytes_[kWarpRows * kColumns * sizeof(Element)];
};

// Floats need no staging, since a quad's pairs fill a sector. `row_address(row)` is where a row
// belongs, or null to skip it.
template <int kColumns>
SOFTFUSE_DEVICE void store_floats(const Accumulator<kColumns>& source,
                                  const float (&factors)[kThreadRows], int columns,
                                  bool is_vectorized, int64_t stride_bytes, auto row_address) {
  const int first = fragment_first_column(ptx::lane());
  for (int own = 0; own < kThreadRows; ++own) {
    std::byte* const row = row_address(fragment_row(ptx::lane(), own));
    const int count = row == nullptr ? 0 : columns - first;
#pragma unroll
    for (int i = 2 * own; i < source.kCount; i += 4) {
      const float2 pair{source.values[i] * factors[own], source.values[i + 1] * factors[own]};
      std::byte* const address = row + (first + element_column(i)) * stride_bytes;
      if (element_column(i) >= count) continue;
      if (is_vectorized) {
        *reinterpret_cast<float2*>(address) = pair;
        continue;
      }
      *reinterpret_cast<float*>(address) = pair.x;
      if (element_column(i) + 1 < count) *reinterpret_cast<float*>(address + stride_bytes) = pair.y;
    }
  }
}

}  // namespace softfuse::tile
