// The table of Hopper's forward kernels whose GEMMs take 8 bits.
#pragma once

#include "arch/cuda/attention/variants.h"

namespace softfuse::sm90::eight_bit {

using cuda::kNone;
using cuda::Scores;

struct Shape {
  int dim;
  int dim_v;
  int consumers;  // Warpgroups, with 64 query rows each
  int key_stages;
  int value_stages;
  int staged_columns;
};

struct Variant {
  Shape shape;
  cuda::LocalBytes local_bytes;
};

// clang-format off
inline constexpr std::array kVariants = {
    //                       stages  staged
    //       dim dim_v  WGs   K  V   columns
    Variant{{ 64,   64,   3,  4, 4,   64}, {0, 256, kNone, 256, kNone, kNone}},
    Variant{{128,  128,   3,  4, 4,  128}, {48, 320, kNone, 320, kNone, kNone}},
    Variant{{192,  128,   3,  3, 3,  128}, {48, 320, kNone, 320, kNone, kNone}},
    Variant{{256,  256,   2,  3, 2,   64}, {0, 256, kNone, 256, kNone, kNone}},
};
// clang-format on

inline constexpr int kBlockKeys = 128;

}  // namespace softfuse::sm90::eight_bit
