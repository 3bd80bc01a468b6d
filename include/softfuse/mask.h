// A mask for dense attention, as a grid of blocks. docs/masks.md describes masks.
#pragma once

#include <cstdint>
#include <optional>

#include "softfuse/context.h"
#include "softfuse/export.h"
#include "softfuse/tensor.h"

namespace softfuse {

struct BlockMask {
  // Blocks that have bits are squares of this side, and take this many words each.
  static constexpr int kSide = 64;
  static constexpr int kWords = 68;

  // [B or 1, Hq or 1, block rows, block columns], from the top left. 0 drops a block, and 1 keeps
  // it. It is bool, or int32 where 2 + i keeps what row i of `bits` says.
  Tensor blocks;
  int64_t block_queries = kSide;
  int64_t block_keys = kSide;
  // Contiguous int64 [n, kWords]. Bit j of word i is for the block's query i and key j. The last
  // four words are the unions of each 16 before them.
  std::optional<Tensor> bits{};
};

// Fills in a mask from `keep`, which is bool [B or 1, Hq or 1, Sq, Sk]. The mask's blocks must be
// contiguous int32, and its bits must have a row for each. It needs no workspace.
SOFTFUSE_API void pack_mask(const Tensor& keep, const BlockMask& mask, const Context& context = {});

}  // namespace softfuse
