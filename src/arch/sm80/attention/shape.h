// A row of the table of portable forward kernels.
#pragma once

#include "arch/cuda/attention/variants.h"
#include "arch/sm80/tile/stages.h"

namespace softfuse::sm80 {

using cuda::kNone;
using cuda::Scores;

struct ForwardShape {
  // Its queries come with each block of keys, in slices, and it computes the scores again for each
  // part of the values' columns. So it serves any head dim, and float32.
  constexpr bool is_wide() const { return key_bytes == 0; }
  constexpr int rows() const { return warps * m_tiles * kWarpRows; }
  constexpr int segment_blocks() const { return cuda::kMaxSummedKeys / block_keys; }

  constexpr ForwardShape for_scores(Scores scores) const {
    ForwardShape shape = *this;
    if (scores != Scores::kGeneral) return shape;
    shape.max_ctas = min(max_ctas, mma::kMaxGeneralWarps / warps);
    shape.block_keys = min(block_keys, 96);  // More would spill.
    shape.holds_queries = false;
    return shape;
  }

  constexpr mma::Footprint footprint() const {
    const int keys = is_wide() ? (block_keys + rows()) * mma::kSliceBytes : block_keys * key_bytes;
    return {mma::kHeaderBytes + (holds_queries ? 0 : rows() * key_bytes),
            max(keys, block_keys * value_bytes), max_ctas};
  }

  // Of the longest rows that it holds at once. Shorter ones are padded with zeros.
  int key_bytes;
  int value_bytes;
  int m_tiles;  // Of 16 query rows, for each warp
  int block_keys;
  int max_ctas;  // As many as an SM's registers hold
  int warps = 4;
  // In registers, where their shared memory would leave no room for another CTA.
  bool holds_queries = false;
};

// With few queries one warp of a CTA has all the rows, and more CTAs are what hides its latency.
enum class Use : uint8_t { kTensor, kPages, kPagesForFewQueries, kScaledPages };

struct Variant {
  Use use;
  ForwardShape shape;
  cuda::LocalBytes local_bytes;
};

}  // namespace softfuse::sm80
