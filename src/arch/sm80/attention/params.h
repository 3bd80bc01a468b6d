// The table of forward kernels for Ampere and later GPUs, and what the host hands to them.
#pragma once

#include <array>

#include "arch/cuda/attention/params.h"
#include "arch/sm80/tile/stages.h"

namespace softfuse::sm80 {

using cuda::Scores;

inline constexpr int kWarps = 4;

struct ForwardShape {
  // Its queries come with each block of keys, in slices, and it computes the scores again for each
  // part of the values' columns. So it serves any head, and float32.
  constexpr bool is_wide() const { return key_bytes == 0; }
  constexpr int rows() const { return kWarps * m_tiles * kWarpRows; }
  constexpr int segment_blocks() const { return cuda::kMaxSummedKeys / block_keys; }

  constexpr mma::Footprint footprint() const {
    const int keys = is_wide() ? (block_keys + rows()) * mma::kSliceBytes : block_keys * key_bytes;
    return {mma::kHeaderBytes + rows() * key_bytes, max(keys, block_keys * value_bytes), max_ctas};
  }

  // Of the longest rows that it holds at once. Shorter ones are padded with zeros.
  int key_bytes;
  int value_bytes;
  int m_tiles;  // Of 16 query rows, for each warp
  int block_keys;
  int max_ctas;  // That a multiprocessor's registers hold
};

// The first that fits is the fastest. Those after the wide one are for pages with few queries,
// where one warp of a block has all the rows, and more blocks are what hides its latency.
inline constexpr std::array kShapes = {ForwardShape{128, 128, 2, 96, 2},
                                       ForwardShape{256, 256, 2, 64, 2},
                                       ForwardShape{384, 256, 2, 64, 2},
                                       ForwardShape{512, 512, 1, 64, 2},
                                       ForwardShape{0, mma::kPartBytes, 1, 64, 2},
                                       ForwardShape{128, 128, 1, 64, 4},
                                       ForwardShape{256, 256, 1, 64, 3}};
inline constexpr int kWideShape = 4;

// Its problem's q, k and v are the copies, where there are any.
struct ForwardParams : cuda::CommonParams {
  int stages;
  bool pages_are_vectorized;  // Of eight elements
};

// Each is compiled in a file of its own. Biased scores include the modified ones and FP8 pages.
template <int kShape, bool kIsPaged, Scores kScores>
void launch_forward(const ForwardParams& params, void* stream);

}  // namespace softfuse::sm80
