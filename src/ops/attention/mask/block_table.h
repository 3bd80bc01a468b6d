// A mask as a grid of blocks, with bits for those that are partly kept. `BlockMask` in
// include/softfuse/mask.h is its public form.
#pragma once

#include "base/divisor.h"
#include "ops/attention/mask/band.h"

namespace softfuse {

struct BlockTable {
  static constexpr int kSide = 64;
  static constexpr int kWords = 68;
  // After a block's rows come the unions of each this many.
  static constexpr int kUnitedRows = kSide / (kWords - kSide);
  enum State : uint32_t { kEmpty, kFull, kFirstPartial };

  // One row of the grid.
  SOFTFUSE_INLINE const std::byte* row_of(int sequence, int head, int block_row) const {
    return states.at(sequence, head, block_row);
  }

  // Whatever the tensor holds, it leads to no bits outside theirs.
  SOFTFUSE_INLINE uint32_t state(const std::byte* row, int column) const {
    const std::byte* address = row + column * states.stride_bytes[3];
    const uint32_t stored =
        states.dtype == DType::kBool ? load_from<uint8_t>(address) : load_from<uint32_t>(address);
    return min(stored, last_state);
  }

  SOFTFUSE_INLINE uint64_t word(uint32_t partial_state, int index) const {
    return bits[int64_t{partial_state - kFirstPartial} * kWords + index];
  }

  SOFTFUSE_INLINE Range keys_of(int column) const {
    const int begin = column * block_keys.value();
    return {begin, begin + min(block_keys.value(), INT32_MAX - begin)};
  }

  // The blocks under a range that is not empty.
  SOFTFUSE_INLINE Range rows_under(Range queries) const {
    return {block_queries.quotient(queries.begin), block_queries.quotient(queries.end - 1) + 1};
  }
  SOFTFUSE_INLINE Range columns_under(Range keys) const {
    return {block_keys.quotient(keys.begin), block_keys.quotient(keys.end - 1) + 1};
  }

  // Clears the bits of the 32 keys from `first_key` that each query drops. Every lane of a warp
  // takes as many turns, and each turn's loads wait together.
  template <int kQueries>
  SOFTFUSE_INLINE void drop(const Sequence& sequence, int head, const int (&queries)[kQueries],
                            int first_key, uint32_t (&kept)[kQueries]) const {
    const int last_key = sequence.keys.size() - 1;
    const int first_column = block_keys.quotient(clamp(first_key, 0, last_key));
    const int last_column = block_keys.quotient(last_key);
    const int shift = first_key & (kSide - 1);
    SOFTFUSE_DO_NOT_UNROLL
    for (int turn = 0; turn <= block_keys.quotient_up(31); turn += 2) {
      SOFTFUSE_UNROLL
      for (int i = 0; i < 2 * kQueries; ++i) {
        const int query = queries[i / 2];
        const int column = min(first_column + turn + i % 2, last_column);
        const uint32_t own =
            state(row_of(sequence.index, head, block_queries.quotient(query)), column);
        uint64_t row = own == kEmpty ? 0 : ~uint64_t{0};
        if (own >= kFirstPartial) row = word(own, query & (kSide - 1));
        const auto rotated = static_cast<uint32_t>(row >> shift | row << (-shift & (kSide - 1)));
        kept[i / 2] &= rotated | ~keys_of(column).bits_from(first_key);
      }
    }
  }

  SOFTFUSE_INLINE Cover cover(int sequence, int head, Range queries, Range keys) const {
    Cover total{{}, true};
    if (ignores_queries) queries = {0, 1};
    const Range rows = rows_under(queries);
    const Range columns = columns_under(keys);
    SOFTFUSE_DO_NOT_UNROLL
    for (int column = columns.begin; column < columns.end; ++column) {
      uint64_t any = 0;
      SOFTFUSE_DO_NOT_UNROLL
      for (int row = rows.begin; row < rows.end; ++row) {
        const uint32_t own = state(row_of(sequence, head, row), column);
        total.is_full &= own == kFull || (ignores_queries && own != kEmpty);
        if (own == kFull) any = ~uint64_t{0};
        if (own >= kFirstPartial) any |= unite(own, queries, row * kSide);
      }
      if (any == 0) continue;
      Range inside = keys_of(column);
      if (~any != 0) {
        const Range asked = intersect(inside, keys);
        total.is_full &= ~any >> (asked.begin - inside.begin) << (kSide - asked.size()) == 0;
        inside = {inside.begin + lowest_bit(any), inside.begin + highest_bit(any) + 1};
      }
      total.keys = hull(total.keys, intersect(inside, keys));
    }
    return total;
  }

  View<4> states;  // [sequence, head, block row, block column]
  const uint64_t* bits = nullptr;
  uint32_t last_state = kFull;
  bool ignores_queries = false;  // All of them keep the same keys, as under key padding.
  Divisor block_queries;
  Divisor block_keys;

 private:
  SOFTFUSE_INLINE uint64_t unite(uint32_t partial_state, Range queries, int first_query) const {
    uint64_t any = 0;
    SOFTFUSE_UNROLL
    for (int row = 0; row < kSide; row += kUnitedRows) {
      if (queries.begin - first_query < row + kUnitedRows && row < queries.end - first_query) {
        any |= word(partial_state, kSide + row / kUnitedRows);
      }
    }
    return any;
  }
};

}  // namespace softfuse
