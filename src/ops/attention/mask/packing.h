// The auxiliary kernel that turns a boolean tensor into a table of blocks.
#pragma once

#include "base/team.h"
#include "ops/attention/mask/block_table.h"

namespace softfuse {

// For each block, which has bits of its own whether or not it needs them. The tensor's last row
// and column stand in for those past them, so that a block at the edge can be full or empty.
struct MaskPacking {
  static constexpr int kSide = BlockTable::kSide;

  int64_t items() const { return int64_t{shape[0]} * shape[1] * blocks(2) * blocks(3); }
  SOFTFUSE_INLINE int blocks(int axis) const { return ceil_div(shape[axis], kSide); }

  SOFTFUSE_INLINE void run(auto team, int64_t item) const {
    const auto block = static_cast<int>(item);
    const int block_row = block / blocks(3);
    const int matrix = block_row / blocks(2);
    const int first_query = block_row % blocks(2) * kSide;
    uint64_t* const words = bits + item * BlockTable::kWords;
    uint64_t any = 0;
    uint64_t all = ~uint64_t{0};
    uint64_t word = 0;
    for (int first = 0; first < kSide; first += BlockTable::kUnitedRows) {
      uint64_t united = 0;
      for_each_in(team, {first, first + BlockTable::kUnitedRows}, [&](int row) {
        const int query = first_query + min(row, shape[2] - 1 - first_query);
        // A row that all queries share is read once.
        if (shape[2] > 1 || row < team.kLanes) {
          word = pack_row(keep.at(matrix / shape[1], matrix % shape[1], query),
                          block % blocks(3) * kSide);
        }
        words[row] = word;
        united |= word;
        all &= word;
      });
      united = team.reduce(united, [](uint64_t a, uint64_t b) { return a | b; });
      if (team.lane() == 0) words[kSide + first / BlockTable::kUnitedRows] = united;
      any |= united;
    }
    const bool is_full = team.vote(~all != 0) == 0;
    const uint32_t if_kept = is_full ? BlockTable::kFull : BlockTable::kFirstPartial + block;
    if (team.lane() == 0) states[block] = any == 0 ? BlockTable::kEmpty : if_kept;
  }

  SOFTFUSE_INLINE uint64_t pack_row(const std::byte* row, int first_key) const {
    const int last = shape[3] - 1 - first_key;
    const int64_t stride = keep.stride_bytes[3];
    const std::byte* const first = row + first_key * stride;
    uint64_t word = 0;
    if (stride != 1 || last < kSide - 1 || reinterpret_cast<uintptr_t>(first) % 8 != 0) {
      for (int key = 0; key < kSide; ++key) {
        word |= static_cast<uint64_t>(first[min(key, last) * stride] != std::byte{0}) << key;
      }
      return word;
    }
    constexpr uint64_t kLowBits = 0x7F7F7F7F7F7F7F7F;
    SOFTFUSE_UNROLL
    for (int key = 0; key < kSide; key += 8) {
      const auto flags = load_from<uint64_t>(first + key);
      // The top bit of each byte that is not 0. The product brings those eight together.
      const uint64_t tops = (flags | ((flags & kLowBits) + kLowBits)) & ~kLowBits;
      word |= tops * 0x0002040810204081 >> 56 << key;
    }
    return word;
  }

  View<4> keep;
  int shape[4];
  uint32_t* states;
  uint64_t* bits;
};

}  // namespace softfuse
