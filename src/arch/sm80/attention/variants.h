// The table of forward kernels for Ampere and later GPUs.
#pragma once

#include "arch/cuda/attention/variants.h"
#include "arch/sm80/tile/stages.h"

namespace softfuse::sm80 {

using cuda::kNone;
using cuda::Scores;

inline constexpr int kWarps = 4;

struct ForwardShape {
  // Its queries come with each block of keys, in slices, and it computes the scores again for each
  // part of the values' columns. So it serves any head dim, and float32.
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
  int max_ctas;  // As many as an SM's registers hold
};

// With few queries one warp of a CTA has all the rows, and more CTAs are what hides its latency.
enum class Use : uint8_t { kTensor, kPages, kPagesForFewQueries, kScaledPages };

struct Variant {
  Use use;
  ForwardShape shape;
  cuda::LocalBytes local_bytes;
};

// The first that fits is the fastest.
// clang-format off
inline constexpr std::array kVariants = {
    //                                  key  value      M     block  CTAs
    //                                 bytes bytes    tiles   keys  per SM
    Variant{Use::kTensor,             { 128,  128,      2,     96,    2}, {16, 96, kNone, kNone, kNone, 192}},
    Variant{Use::kTensor,             { 256,  256,      2,     64,    2}, {32, 128, kNone, kNone, kNone, 256}},
    Variant{Use::kTensor,             { 384,  256,      2,     64,    2}, {32, kNone, kNone, kNone, kNone, 288}},
    Variant{Use::kTensor,             { 512,  512,      1,     64,    2}, {16, kNone, kNone, kNone, kNone, 128}},
    Variant{Use::kTensor,             {   0,  512,      1,     64,    2}, {kNone, kNone, kNone, kNone, kNone, 160}},
    Variant{Use::kPagesForFewQueries, { 128,  128,      1,     64,    4}, {32, kNone, kNone, kNone, kNone, 160}},
    Variant{Use::kPagesForFewQueries, { 256,  256,      1,     64,    3}, {32, kNone, kNone, kNone, kNone, 128}},
    Variant{Use::kPages,              { 128,  128,      2,     96,    2}, {40, kNone, kNone, kNone, kNone, 192}},
    Variant{Use::kPages,              { 256,  256,      2,     64,    2}, {96, kNone, kNone, kNone, kNone, 224}},
    Variant{Use::kPages,              { 384,  256,      2,     64,    2}, {96, kNone, kNone, kNone, kNone, 224}},
    Variant{Use::kPages,              { 512,  512,      1,     64,    2}, {16, kNone, kNone, kNone, kNone, 128}},
    Variant{Use::kPages,              {   0,  512,      1,     64,    2}, {kNone, kNone, kNone, kNone, kNone, 128}},
    Variant{Use::kScaledPages,        { 256,  256,      1,     64,    3}, {kNone, kNone, kNone, kNone, kNone, 128}},
    Variant{Use::kScaledPages,        { 512,  512,      1,     64,    2}, {kNone, kNone, kNone, kNone, kNone, 128}},
    Variant{Use::kScaledPages,        {   0,  512,      1,     64,    2}, {kNone, kNone, kNone, kNone, kNone, 192}},
};
// clang-format on

}  // namespace softfuse::sm80
