// The table of Hopper's forward kernels whose GEMMs take 8 bits.
#pragma once

#include "arch/cuda/attention/variants.h"

namespace softfuse::sm90::eight_bit {

using cuda::kNone;
using cuda::Scores;

// Of the copy of k and v, and of all kernels but MLA's.
inline constexpr int kBlockKeys = 128;

struct Shape {
  // MLA's values are its keys' first columns. Two warpgroups each sum half of them.
  constexpr bool is_mla() const { return dim_v > 256; }
  constexpr int value_parts() const { return is_mla() ? 2 : 1; }
  constexpr int row_groups() const { return consumers / value_parts(); }
  constexpr int block_keys() const { return is_mla() ? kBlockKeys / 2 : kBlockKeys; }

  int dim;
  int dim_v;
  int consumers;  // Warpgroups, with 64 query rows each
  int key_stages;
  int value_stages;
  int staged_columns;
  int page_stages = 0;  // For a cache's values, before they are transposed
};

struct Variant {
  Source source;
  Shape shape;
  cuda::LocalBytes local_bytes;
};

// clang-format off
inline constexpr std::array kVariants = {
    //                                           stages  staged  page
    //                           dim dim_v  WGs   K  V   columns stages
    Variant{Source::kTensor,   { 64,   64,   3,  4, 4,   64},     {0, 256, kNone, kNone, kNone, 320}},
    Variant{Source::kTensor,   {128,  128,   3,  4, 4,  128},     {0, 256, kNone, kNone, kNone, 480}},
    Variant{Source::kTensor,   {192,  128,   3,  3, 3,  128},     {48, 256, kNone, kNone, kNone, 480}},
    Variant{Source::kTensor,   {256,  256,   2,  3, 2,   64},     {0, 256, kNone, kNone, kNone, 352}},
    Variant{Source::kFp8Pages, { 64,   64,   3,  4, 4,   64,  4}, {16, kNone, kNone, kNone, kNone, 384}},
    Variant{Source::kFp8Pages, {128,  128,   3,  4, 3,   64,  3}, {16, kNone, kNone, kNone, kNone, 512}},
    Variant{Source::kFp8Pages, {192,  128,   3,  3, 2,   64,  2}, {64, kNone, kNone, kNone, kNone, 512}},
    Variant{Source::kFp8Pages, {256,  256,   2,  2, 2,   64,  1}, {32, kNone, kNone, kNone, kNone, 416}},
    Variant{Source::kFp8Pages, {576,  512,   2,  3, 2,  128,  0}, {16, kNone, kNone, kNone, kNone, 224}},
};
// clang-format on

inline constexpr int kWidestTensor = 256;

}  // namespace softfuse::sm90::eight_bit
