// Turns a warp's 16-bit rows into float16 ones, each scaled by the power of two that puts its
// largest value just under float16's limit. That is exact for every value within 2^-31 of the
// largest.
#pragma once

#include "arch/cuda/ptx/numbers.cuh"
#include "arch/cuda/tile/fragment.cuh"
#include "arch/sm90/tile/shared_tile.cuh"

namespace softfuse::tile {

// All calls are made by the whole warp.
template <class Input>
class RowNormaliser {
 public:
  // `units` get what the new rows must be multiplied by to have their old size.
  SOFTFUSE_DEVICE RowNormaliser(bool negate, float (&units)[kThreadRows])
      : signs_(negate ? 0x80008000 : 0), units_(units) {}

  template <int kColumns>
  SOFTFUSE_DEVICE void convert(Operand<Float16, kColumns>& rows) {
#pragma unroll
    for (int i = 0; i < rows.kPairs; i += kBlockPairs) measure(rows.pairs + i);
    settle();
#pragma unroll
    for (int i = 0; i < rows.kPairs; i += kBlockPairs) convert_block(rows.pairs + i);
  }

  // In place, and in two steps. Other warps may measure the same rows, to learn their units.
  template <int kRows, int kColumns>
  SOFTFUSE_DEVICE void measure(const SharedTile<Float16, kRows, kColumns>& tile, int first_row) {
    uint32_t pairs[kBlockPairs];
#pragma unroll
    for (int column = 0; kNeedsScaling && column < kColumns; column += 16) {
      ptx::ldmatrix(pairs, tile.matrix_address(first_row, column));
      measure(pairs);
    }
    settle();
  }

  template <int kRows, int kColumns>
  SOFTFUSE_DEVICE void convert(SharedTile<Float16, kRows, kColumns>& tile, int first_row) const {
    uint32_t pairs[kBlockPairs];
#pragma unroll
    for (int column = 0; column < kColumns; column += 16) {
      ptx::ldmatrix(pairs, tile.matrix_address(first_row, column));
      convert_block(pairs);
      ptx::stmatrix(tile.matrix_address(first_row, column), pairs);
    }
    ptx::fence_proxy_async();
  }

 private:
  static constexpr bool kNeedsScaling = std::is_same_v<Input, BFloat16>;
  // A thread's part of 16 x 16 values. Its rows take turns.
  static constexpr int kBlockPairs = 4;

  SOFTFUSE_DEVICE void measure(const uint32_t* pairs) {
#pragma unroll
    for (int i = 0; i < kBlockPairs; ++i)
      largest_[i % 2] = __vmaxu2(largest_[i % 2], pairs[i] & 0x7FFF7FFF);
  }

  SOFTFUSE_DEVICE void settle() {
    for (int row = 0; row < kThreadRows; ++row) {
      units_[row] = 1;
      if constexpr (kNeedsScaling) {
        const uint32_t own = max(largest_[row], largest_[row] << 16);
        const uint32_t largest = reduce_row(own, [](uint32_t a, uint32_t b) { return max(a, b); });
        // Biased. The floor leaves float32 room for the other factors of a score.
        const uint32_t exponent = max(largest >> 23, 64U) - 14;
        units_[row] = bits_as<float>(exponent << 23);
        factors_[row] = bits_as<float>((254 - exponent) << 23 | (signs_ & 0x80000000));
      }
    }
  }

  SOFTFUSE_DEVICE void convert_block(uint32_t* pairs) const {
#pragma unroll
    for (int i = 0; i < kBlockPairs; ++i) {
      pairs[i] = !kNeedsScaling
                     ? pairs[i] ^ signs_
                     : ptx::pack<Float16>(bits_as<float>(pairs[i] << 16) * factors_[i % 2],
                                          bits_as<float>(pairs[i] & 0xFFFF0000) * factors_[i % 2]);
    }
  }

  uint32_t signs_;
  float (&units_)[kThreadRows];
  uint32_t largest_[kThreadRows] = {};
  float factors_[kThreadRows] = {};
};

}  // namespace softfuse::tile
