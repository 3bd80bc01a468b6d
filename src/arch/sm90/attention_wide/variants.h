// The table of Hopper's wide forward kernels.
#pragma once

#include "arch/cuda/attention/variants.h"

namespace softfuse::sm90::wide {

using cuda::kNone;
using cuda::Scores;

struct Variant {
  Arithmetic arithmetic;
  cuda::LocalBytes local_bytes;
};

// In the order of `Arithmetic`.
inline constexpr std::array kVariants = {
    Variant{Arithmetic::kBFloat16, {16, kNone, kNone, kNone, kNone, 256}},
    Variant{Arithmetic::kFloat16, {16, kNone, kNone, kNone, kNone, 256}},
    Variant{Arithmetic::kTf32, {16, kNone, kNone, kNone, kNone, 256}},
    Variant{Arithmetic::kFp32, {16, kNone, kNone, kNone, kNone, 256}},
};

}  // namespace softfuse::sm90::wide
