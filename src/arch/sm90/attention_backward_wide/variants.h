// The table of Hopper's wide backward kernels.
#pragma once

#include <array>

#include "arch/cuda/attention/variants.h"

namespace softfuse::backward::wide {

using cuda::kNone;
using cuda::Scores;

struct Variant {
  Arithmetic arithmetic;
  cuda::LocalBytes local_bytes;
};

// In the order of `Arithmetic`.
inline constexpr std::array kVariants = {
    Variant{Arithmetic::kBFloat16, {72, kNone, 40}},
    Variant{Arithmetic::kFloat16, {72, kNone, 40}},
    Variant{Arithmetic::kTf32, {0, kNone, 96}},
    Variant{Arithmetic::kFp32, {368, kNone, 744}},
};

}  // namespace softfuse::backward::wide
