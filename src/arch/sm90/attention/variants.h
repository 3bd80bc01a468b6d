// The table of Hopper's fused forward kernels.
#pragma once

#include "arch/cuda/attention/variants.h"

namespace softfuse::sm90 {

using cuda::kNone;
using cuda::Scores;

struct ForwardShape {
  constexpr int row_groups() const { return consumers / value_parts; }
  constexpr int rows() const { return 64 * row_groups(); }
  constexpr bool is_tf32() const { return staged_columns == 0; }

  // A bias takes the room of some stages.
  constexpr ForwardShape for_scores(Scores scores) const {
    ForwardShape shape = *this;
    if (scores != Scores::kBiased) return shape;
    --shape.key_stages;
    shape.value_stages = min(value_stages, shape.key_stages);
    shape.staged_columns = 64;
    return shape;
  }

  // Under a mask a block is made of runs of up to 64 keys, so that narrow patterns fill it.
  constexpr int block_parts(Scores scores) const {
    return scores == Scores::kMasked || scores == Scores::kBiased ? block_keys / 64 : 1;
  }

  // The largest head dims it serves; smaller ones are padded with zeros as they are loaded.
  int dim;
  int dim_v;

  int consumers;  // Warpgroups, with 64 query rows each
  int block_keys;
  int key_stages;
  int value_stages;
  int query_stages;
  int staged_columns;  // How much of an output row is on its way at a time. Floats need none.
  // Saves a third of Q K^T's reads of shared memory, and frees the query stage at once.
  bool queries_in_registers;
  // FP8 keys, and as many values, wait to be widened in a queue of this many chunks of this size.
  int fp8_stages = 0;
  int fp8_keys = 0;
  // Where one's registers cannot hold a row of the output, this many warpgroups take the same rows.
  // Each computes all the scores, and a part of the columns.
  int value_parts = 1;
};

struct Variant {
  Source source;
  ForwardShape shape;
  cuda::LocalBytes local_bytes;
};

// The first that fits, and `serves` the scores, is the fastest. MLA's 576 / 512 is for pages only,
// since the wide kernel is faster for tensors. FP8 pages give up stages to make room for their
// queue.
// clang-format off
inline constexpr std::array kVariants = {
    //                                           block stages   staged  Q in    FP8 queue  value
    //                           dim dim_v  WGs  keys  K  V  Q  columns regs    stages keys parts
    Variant{Source::kTensor,   { 64,   64,   3,  128,  4, 4, 2,    64,  false},  {0, 224, 0, 256, 224, 448}},
    Variant{Source::kTensor,   { 96,   96,   2,  128,  3, 2, 1,   128,  true},   {0, kNone, kNone, kNone, kNone, kNone}},
    Variant{Source::kTensor,   {128,  128,   2,  128,  3, 2, 1,   128,  true},   {0, 192, 0, 224, 192, 416}},
    Variant{Source::kTensor,   {192,  128,   2,  128,  2, 2, 1,    64,  false},  {0, 192, 0, 224, kNone, 224}},
    Variant{Source::kTensor,   {160,  160,   2,   64,  3, 3, 1,    64,  true},   {0, kNone, kNone, kNone, kNone, kNone}},
    Variant{Source::kTensor,   {256,  256,   2,   64,  2, 2, 1,   128,  false},  {0, 224, 0, 224, kNone, 256}},
    Variant{Source::kTensor,   { 64,   64,   2,  128,  2, 3, 2,     0,  true},   {0, kNone, 32, 192, kNone, 192}},
    Variant{Source::kTensor,   {128,  128,   2,   64,  2, 3, 1,     0,  true},   {0, kNone, 8, 192, kNone, 288}},
    Variant{Source::kPages,    { 64,   64,   3,  128,  4, 4, 2,    64,  false},  {48, kNone, 48, 224, kNone, 448}},
    Variant{Source::kPages,    { 96,   96,   2,  128,  3, 2, 1,   128,  true},   {0, kNone, kNone, kNone, kNone, kNone}},
    Variant{Source::kPages,    {128,  128,   2,  128,  3, 2, 1,   128,  true},   {0, kNone, 0, 192, kNone, 480}},
    Variant{Source::kPages,    {192,  128,   2,  128,  2, 2, 1,    64,  false},  {0, kNone, 0, 128, kNone, 288}},
    Variant{Source::kPages,    {256,  256,   2,   64,  2, 2, 1,   128,  false},  {0, kNone, 0, 160, kNone, 192}},
    Variant{Source::kPages,    {576,  512,   2,   32,  2, 2, 1,    64,  false,  0,  0, 2}, {0, kNone, 0, 128, kNone, 128}},
    Variant{Source::kFp8Pages, { 64,   64,   3,  128,  3, 3, 2,    64,  false,  4, 64}, {8, kNone, 8, 224, kNone, 480}},
    Variant{Source::kFp8Pages, {128,  128,   2,  128,  2, 2, 1,    64,  true,   4, 64}, {0, kNone, 0, 224, kNone, 480}},
    Variant{Source::kFp8Pages, {192,  128,   2,   64,  2, 2, 1,   128,  false,  4, 32}, {0, kNone, 0, 192, kNone, 192}},
    Variant{Source::kFp8Pages, {256,  256,   2,   64,  2, 1, 1,    64,  false,  3, 32}, {0, kNone, 0, 224, kNone, 256}},
    Variant{Source::kFp8Pages, {576,  512,   2,   32,  1, 1, 1,    64,  false,  2, 32, 2}, {0, kNone, 0, 128, kNone, 128}},
    Variant{Source::kScaledPages, { 64,  64, 2,  128,  3, 3, 2,    64,  false,  6, 64}, {0, kNone, kNone, kNone, kNone, 256}},
    Variant{Source::kScaledPages, {128, 128, 2,   64,  3, 3, 1,    64,  true,   5, 64}, {0, kNone, kNone, kNone, kNone, 192}},
    Variant{Source::kScaledPages, {256, 256, 2,   32,  2, 2, 1,    64,  false,  4, 32}, {0, kNone, kNone, kNone, kNone, 224}},
};
// clang-format on

// Pages whose size is a multiple of this are read by TMA, this many keys at a time.
inline constexpr int kSpanKeys = 16;
// For other multiples of this, the fused kernel reads 16-bit pages a swizzle atom at a time.
inline constexpr int kSmallBoxKeys = 8;

// Rows with scales of their own are read in words, to which vLLM's layout aligns them.
inline constexpr int kWordBytes = 4;

// A tile's work is read until its rows are stored, by when the next two may have been broadcast.
inline constexpr int kWorkStages = 4;

}  // namespace softfuse::sm90
