// A warp's 16 rows of the running sums of a weight's gradient.
#pragma once

#include "arch/cuda/ptx/warp.cuh"
#include "arch/cuda/tile/fragment.cuh"
#include "ops/vocab/gemms.h"

namespace softfuse::vocab {

// Within a run of columns, a thread's eight values of a row lie together, so each moves in one
// load.
template <int kColumns>
class RunningTile {
 public:
  SOFTFUSE_DEVICE RunningTile(const GradientGemm& gemm, GemmTile place)
      : gemm_(gemm), place_(place) {}

  SOFTFUSE_DEVICE void add_to(tile::Accumulator<kColumns>& result, float factor) const {
    for_each_run([&](int64_t index, int first, bool exists) {
      const uint4 halves = exists ? *high(index) : uint4{};
      const uint2 bytes = exists ? *low(index) : uint2{};
      const uint32_t pairs[] = {halves.x, halves.y, halves.z, halves.w};
#pragma unroll
      for (int i = 0; i < kRunValues; ++i) {
        const uint32_t selector = (i % 2 == 0 ? 0x1000 : 0x3200) + (4 + i % 4) * 0x11;
        const uint32_t sum = __byte_perm(pairs[i / 2], i < 4 ? bytes.x : bytes.y, selector);
        result.values[first + i / 2 * 4 + i % 2] += factor * bits_as<float>(sum);
      }
    });
  }

  SOFTFUSE_DEVICE void put(const tile::Accumulator<kColumns>& result) const {
    for_each_run([&](int64_t index, int first, bool exists) {
      const auto join = [&](int pair, uint32_t selector) {
        return __byte_perm(bits_as<uint32_t>(result.values[first + 4 * pair]),
                           bits_as<uint32_t>(result.values[first + 4 * pair + 1]), selector);
      };
      const auto bytes = [&](int pair) {
        return __byte_perm(join(pair, 0x51), join(pair + 1, 0x51), 0x5410);
      };
      if (!exists) return;
      __stcs(high(index),
             uint4{join(0, 0x7632), join(1, 0x7632), join(2, 0x7632), join(3, 0x7632)});
      __stcs(low(index), uint2{bytes(0), bytes(2)});
    });
  }

 private:
  static constexpr int kRunColumns = RunningSums::kRunColumns;
  static constexpr int kRunValues = kRunColumns / 4;
  static_assert(kColumns % kRunColumns == 0);

  // Calls `visit(its first sum's index, its first value's, whether it lies in the gradient)`.
  SOFTFUSE_DEVICE void for_each_run(auto visit) const {
#pragma unroll
    for (int own = 0; own < tile::kThreadRows; ++own) {
      const int row = place_.row + fragment_row(lane_, own);
      const int end = row < gemm_.shape.rows.limit ? columns() : 0;
      const int64_t index = index_of(row) + lane_ % 4 * kRunValues;
#pragma unroll
      for (int column = 0; column < kColumns; column += kRunColumns)
        visit(index + column, column / 2 + 2 * own, column < end);
    }
  }

  SOFTFUSE_DEVICE int columns() const { return gemm_.shape.columns - place_.column; }
  SOFTFUSE_DEVICE int64_t index_of(int row) const {
    return int64_t{row} * gemm_.shape.columns + place_.column;
  }

  // The gradient is contiguous.
  SOFTFUSE_DEVICE uint4* high(int64_t index) const {
    const int64_t first = int64_t{gemm_.out.first} * gemm_.shape.columns;
    return reinterpret_cast<uint4*>(gemm_.out.rows.first.data + 2 * (first + index));
  }
  SOFTFUSE_DEVICE uint2* low(int64_t index) const {
    return reinterpret_cast<uint2*>(gemm_.running.low_bytes + index);
  }

  const GradientGemm& gemm_;
  GemmTile place_;
  int lane_ = ptx::opaque(ptx::lane());
};

}  // namespace softfuse::vocab
