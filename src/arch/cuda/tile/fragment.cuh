// A warp's 16 rows of a tile, in registers. fragment_map.h says which thread holds what.
#pragma once

#include "arch/cuda/ptx/numbers.cuh"
#include "arch/cuda/tile/fragment_map.h"

namespace softfuse::tile {

inline constexpr int kThreadRows = 2;

struct ColumnMask {
  // For a block whose first column stands for index `first`. `row_mask(thread row)` is a range of
  // indices.
  static SOFTFUSE_DEVICE ColumnMask of(Range block, int first, auto row_mask) {
    const auto column = [&](int index) { return clamp(index, block.begin, block.end) - first; };
    ColumnMask mask;
    for (int row = 0; row < kThreadRows; ++row) {
      const Range kept = row_mask(row);
      mask.bits[row] = columns_as_bits(ptx::lane(), {column(kept.begin), column(kept.end)});
    }
    return mask;
  }

  // Lane j of each quad has its rows' bits for the 32 columns from 32 j.
  template <int kColumns>
  static SOFTFUSE_DEVICE ColumnMask of_row_words(const uint32_t (&words)[kThreadRows]) {
    ColumnMask mask{};
#pragma unroll
    for (int i = 0; i < kColumns / 32 * kThreadRows; ++i) {
      const uint32_t word = __shfl_sync(ptx::kAllLanes, words[i % 2], (ptx::lane() & ~3) + i / 2);
      mask.bits[i % 2] |= own_columns_of(ptx::lane(), word) << 8 * (i / 2);
    }
    return mask;
  }

  // Word i of lane j has the warp's 16 rows of column 32 i + j, in its low half.
  template <int kWords>
  static SOFTFUSE_DEVICE ColumnMask of_column_words(const uint32_t (&words)[kWords]) {
    ColumnMask mask{};
#pragma unroll
    for (int word = 0; word < kWords; word += 2) {
      const uint32_t both =
          __byte_perm(words[word], word + 1 < kWords ? words[word + 1] : 0, 0x5410);
      uint32_t bytes = 0;  // Both rows under the first word, and both under the second
#pragma unroll
      for (int rank = 0; rank < 8; ++rank) {
        const int column = fragment_first_column(ptx::lane()) + column_of_rank(rank);
        bytes |=
            (__shfl_sync(ptx::kAllLanes, both, column) >> fragment_row(ptx::lane(), 0) & 0x01010101)
            << rank;
      }
      mask.bits[0] |= __byte_perm(bytes, 0, 0x4420) << 8 * word;
      mask.bits[1] |= __byte_perm(bytes, 0, 0x4431) << 8 * word;
    }
    return mask;
  }

  // `keeps(thread row, columns past the thread's first)`
  template <int kColumns>
  static SOFTFUSE_DEVICE ColumnMask of_each(auto keeps) {
    ColumnMask mask{};
#pragma unroll
    for (int i = 0; i < kColumns / 2; ++i) {
      if (keeps(element_row(i), element_column(i)))
        mask.bits[element_row(i)] |= 1U << element_rank(i);
    }
    return mask;
  }

  SOFTFUSE_DEVICE bool keeps(int i) const {
    return (bits[element_row(i)] & 1U << element_rank(i)) != 0;
  }

  // Of elements i and i + 1, as two halves.
  SOFTFUSE_DEVICE uint32_t kept_of(uint32_t pair, int i) const {
    if (!keeps(i)) pair &= 0xFFFF0000;
    if (!keeps(i + 1)) pair &= 0x0000FFFF;
    return pair;
  }

  uint32_t bits[kThreadRows];
};

template <int kColumns>
struct Accumulator {
  static constexpr int kCount = kColumns / 2;

  // value = change(value, thread row, columns past the thread's first)
  SOFTFUSE_DEVICE void update(auto change) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      values[i] = change(values[i], element_row(i), element_column(i));
    }
  }

  // Calls `visit(i)` for the elements of each quarter that reaches past the `empty` first columns,
  // and `skip(i)` for the others. The last quarter goes first, and is always visited.
  static SOFTFUSE_DEVICE void for_each_past(int empty, auto visit, auto skip) {
    static_assert(kCount % 16 == 0, "a quarter must have both of a thread's rows");
#pragma unroll
    for (int quarter = 3; quarter >= 0; --quarter) {
      const auto for_each = [&](auto use) {
#pragma unroll
        for (int i = 0; i < kCount / 4; ++i) use(quarter * kCount / 4 + i);
      };
      quarter == 3 || empty < (quarter + 1) * kColumns / 4 ? for_each(visit) : for_each(skip);
    }
  }

  // One of the accumulators that stand side by side in this one.
  template <int kPartColumns>
  SOFTFUSE_DEVICE Accumulator<kPartColumns> part(int index) const {
    Accumulator<kPartColumns> copy;
#pragma unroll
    for (int i = 0; i < copy.kCount; ++i) copy.values[i] = values[index * copy.kCount + i];
    return copy;
  }

  SOFTFUSE_DEVICE void add(const Accumulator& other) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] += other.values[i];
  }

  // It selects, so whatever was outside, NaN included, is gone.
  SOFTFUSE_DEVICE void keep(const ColumnMask& kept, float elsewhere, int empty = 0) {
    static_assert(kColumns <= 128, "a row's bits must fit one register");
    for (int row = 0; row < kThreadRows; ++row) {
      const auto select = [&](int i) {
        if (element_row(i) == row && (kept.bits[row] & 1U << element_rank(i)) == 0)
          values[i] = elsewhere;
      };
      for_each_past(empty, select, [](int) {});
    }
  }

  float values[kCount];
};

// value = tanh(value * its row's scale). The instruction is slow, and shares its unit with the
// exponential. So where values are small, as under a softcap they mostly are, a polynomial serves
// one row of the two.
template <int kColumns>
SOFTFUSE_DEVICE void take_tanh(Accumulator<kColumns>& tile, const float (&scales)[kThreadRows],
                               bool allows_polynomial) {
  const float scale = scales[0];
  float largest[2] = {};
#pragma unroll
  for (int i = 0; i < tile.kCount; ++i) {
    if (element_row(i) == 0) largest[i % 2] = fmaxf(largest[i % 2], fabsf(tile.values[i]));
  }
  const bool has_fifth_power = 0x1p-24F < fabsf(scale) && fabsf(scale) < 0x1p24F;
  const bool is_small = fmaxf(largest[0], largest[1]) * fabsf(scale) <= 0.5F;
  if (!__all_sync(ptx::kAllLanes, allows_polynomial & has_fifth_power & is_small)) {
    return tile.update([&](float x, int row, int) { return ptx::tanh(x * scales[row]); });
  }
  // Its relative error is under 3e-5 there, where the instruction's may be 5e-4.
  const float cube = scale * scale * scale;
  const float third = -0.33206903F * cube;
  const float fifth = 0.1164398F * cube * scale * scale;
  tile.update([&](float x, int row, int) {
    return row == 0 ? x * fmaf(fmaf(fifth, x * x, third), x * x, scale) : ptx::tanh(x * scales[1]);
  });
}

// The A operand of an MMA. Pair i holds what an accumulator has in elements 2i and 2i + 1.
template <class Element, int kColumns>
struct Operand {
  static constexpr int kPairs = kColumns / 4;

  SOFTFUSE_DEVICE const Operand& operand() const { return *this; }
  SOFTFUSE_DEVICE const uint32_t* columns_from(int first) const { return pairs + first / 4; }
  // From an accumulator's elements i and i + 1.
  SOFTFUSE_DEVICE void set_pair(int i, float low, float high) {
    pairs[i / 2] = ptx::pack<Element>(low, high);
  }

  SOFTFUSE_DEVICE void keep(const ColumnMask& kept) {
#pragma unroll
    for (int i = 0; i < kPairs; ++i) pairs[i] = kept.kept_of(pairs[i], 2 * i);
  }

  SOFTFUSE_DEVICE void load(const auto& tile, int first_row) {
#pragma unroll
    for (int column = 0; column < kColumns; column += 16) {
      ptx::ldmatrix(pairs + column / 4, tile.matrix_address(first_row, column));
    }
  }

  uint32_t pairs[kPairs];
};

template <int kColumns>
struct Operand<float, kColumns> : Accumulator<kColumns> {
  SOFTFUSE_DEVICE float operator[](int i) const { return this->values[i]; }
  SOFTFUSE_DEVICE void keep(const ColumnMask& kept) { Accumulator<kColumns>::keep(kept, 0); }
  SOFTFUSE_DEVICE void set_pair(int i, float low, float high) {
    this->values[i] = low;
    this->values[i + 1] = high;
  }
};

// Over the four lanes that share a row.
template <class T>
SOFTFUSE_DEVICE T reduce_row(T value, auto combine) {
  value = combine(value, __shfl_xor_sync(ptx::kAllLanes, value, 1));
  return combine(value, __shfl_xor_sync(ptx::kAllLanes, value, 2));
}

}  // namespace softfuse::tile
