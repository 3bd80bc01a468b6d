// The table of Hopper's wide backward kernels.
#pragma once

#include "arch/sm90/attention_wide/variants.h"

namespace softfuse::backward::wide {

using cuda::kNone;
using cuda::Scores;
using sm90::wide::Variant;

// In the order of `Arithmetic`.
inline constexpr std::array kVariants = {
    Variant{Arithmetic::kBFloat16, {72, kNone, 40}},
    Variant{Arithmetic::kFloat16, {72, kNone, 40}},
    Variant{Arithmetic::kTf32, {0, kNone, 96}},
    Variant{Arithmetic::kFp32, {368, kNone, 744}},
};

}  // namespace softfuse::backward::wide
