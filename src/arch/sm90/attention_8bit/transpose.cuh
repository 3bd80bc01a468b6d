// Turns a block of FP8 values, as a cache holds them, into V^T with its keys in `key_at`'s order.
//
// ldmatrix transposes pairs of bytes, so a thread gets two columns of two keys from each matrix. It
// sorts the bytes of two matrices by their column, and stmatrix puts each word in its column's row.
#pragma once

#include "arch/sm90/attention_8bit/config.cuh"

namespace softfuse::sm90::eight_bit {

// By a whole warp, which takes one of `kParts` equal runs of the columns.
template <int kParts, int kKeys, int kWidth, int kColumns>
SOFTFUSE_DEVICE void transpose(const tile::SharedTile<Float8E4M3, kKeys, kWidth>& rows,
                               ByteTile<kColumns, kKeys>& columns, int part) {
  // A step takes 16 columns of 32 keys.
  constexpr int kOwnColumns = kColumns / kParts;
  constexpr int kKeySteps = kKeys / ptx::kWarpThreads;
  constexpr int kSteps = kOwnColumns / 16 * kKeySteps;
  const auto column_of = [](int step) { return step / kKeySteps * 16; };
  const auto key_of = [](int step) { return step % kKeySteps * ptx::kWarpThreads; };

  // Half of a stored matrix's rows are odd columns, so that they lie in different banks.
  const int lane = ptx::opaque(ptx::lane());
  const uint32_t first_bytes = lane < 16 ? 0x6420 : 0x7531;
  const uint32_t other_bytes = first_bytes ^ 0x1111;
  const int stored_row = part * kOwnColumns + lane % 8 * 2 + (lane / 4 + lane / 8) % 2;
  const uint32_t source = rows.address() + swizzled_offset(kKeys, lane, part * kOwnColumns);
  const uint32_t destination = columns.address() + columns.offset(stored_row, lane / 16 * 16);

  // Loads run ahead by hand, since the compiler may not move one past a store.
  constexpr int kAhead = 3;
  uint32_t loaded[kAhead][4];
  const auto load = [&](int step) {
    const int in_panel = column_of(step) % kPanelRowBytes;
    ptx::ldmatrix_trans(
        loaded[step % kAhead],
        (source ^ in_panel) + swizzled_offset(kKeys, key_of(step), column_of(step) - in_panel));
  };
#pragma unroll
  for (int step = 0; step < kAhead; ++step) load(step);
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    const auto [a, b, c, d] = loaded[step % kAhead];
    const uint32_t words[] = {__byte_perm(a, b, first_bytes), __byte_perm(a, b, other_bytes),
                              __byte_perm(c, d, first_bytes), __byte_perm(c, d, other_bytes)};
    if (step + kAhead < kSteps) load(step + kAhead);
    ptx::stmatrix(is_swizzled(kKeys)
                      ? (destination ^ key_of(step)) + columns.offset(column_of(step), 0)
                      : destination + columns.offset(column_of(step), key_of(step)),
                  words);
  }
}

}  // namespace softfuse::sm90::eight_bit
