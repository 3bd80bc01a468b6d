// The table of forward kernels. The plan and the kernels both read it.
#pragma once

#include <array>
#include <cstdint>
#include <span>

#include "arch/cuda/attention/variants.h"

namespace softfuse::sm90 {

using cuda::Scores;
using cuda::Source;

struct ForwardShape {
  constexpr int row_groups() const { return consumers / value_parts; }
  constexpr int rows() const { return 64 * row_groups(); }
  constexpr bool is_tf32() const { return staged_columns == 0; }

  // The widest heads it serves; narrower ones are padded with zeros as they are loaded.
  int dim;
  int dim_v;

  int consumers;  // Warpgroups, with 64 query rows each
  int block_keys;
  int key_stages;
  int value_stages;
  int query_stages;
  int staged_columns;  // How much of an output row is on its way at a time. Floats need none.
  // Saves a third of the score product's reads of shared memory, and frees the query slot at once.
  bool queries_in_registers;
  // FP8 keys, and as many values, wait to be widened in a queue of this many chunks of this size.
  int fp8_stages = 0;
  int fp8_keys = 0;
  // Where one's registers cannot hold a row of the output, this many warpgroups take the same rows.
  // Each computes all the scores, and a part of the columns.
  int value_parts = 1;
};

// The first that fits is the fastest. The last is for pages only: wide/ is faster for tensors.
// clang-format off
inline constexpr std::array kHalfShapes = {
    //                              block     stages    staged   queries in
    //           dim  dim_v  WGs    keys     K  V  Q    columns  registers
    ForwardShape{ 64,    64,   3,    128,    4, 4, 2,      64,   false},
    ForwardShape{128,   128,   2,    128,    3, 2, 1,     128,   true},
    ForwardShape{192,   128,   2,    128,    2, 2, 1,      64,   false},
    ForwardShape{256,   256,   2,     64,    2, 2, 1,     128,   false},
    ForwardShape{576,   512,   2,     32,    2, 2, 1,      64,   false,   0,  0,   2},
};
// These give up stages to make room for the queue.
inline constexpr std::array kFp8Shapes = {
    ForwardShape{ 64,    64,   3,    128,    3, 3, 2,      64,   false,   4, 64},
    ForwardShape{128,   128,   2,    128,    2, 2, 1,      64,   true,    4, 64},
    ForwardShape{192,   128,   2,     64,    2, 2, 1,     128,   false,   4, 32},
    ForwardShape{256,   256,   2,     64,    2, 1, 1,      64,   false,   3, 32},
    ForwardShape{576,   512,   2,     32,    1, 1, 1,      64,   false,   2, 32,   2},
};
inline constexpr std::array kTensorShapes = {
    kHalfShapes[0], kHalfShapes[1], kHalfShapes[2], kHalfShapes[3],
    ForwardShape{ 64,    64,   2,    128,    2, 3, 2,       0,   true},
    ForwardShape{128,   128,   2,     64,    2, 3, 1,       0,   true},
};
// clang-format on

constexpr std::span<const ForwardShape> shapes_for(Source source) {
  if (source == Source::kTensor) return kTensorShapes;
  return source == Source::kFp8Pages ? kFp8Shapes : kHalfShapes;
}

// Pages whose size is a multiple of this are read by TMA, this many keys at a time.
inline constexpr int kSpanKeys = 16;

}  // namespace softfuse::sm90
