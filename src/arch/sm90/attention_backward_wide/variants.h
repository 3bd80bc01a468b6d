// The table of Hopper's wide backward kernels.
#pragma once

#include "arch/sm90/attention_wide/variants.h"

namespace softfuse::backward::wide {

using cuda::kNone;
using cuda::Scores;
using sm90::wide::Variant;

// In the order of `Arithmetic`.
inline constexpr std::array kVariants = {
    Variant{Arithmetic::kBFloat16, {72, 256, kNone, kNone, kNone, 192}},
    Variant{Arithmetic::kFloat16, {72, 288, kNone, kNone, kNone, 192}},
    Variant{Arithmetic::kTf32, {0, kNone, kNone, kNone, kNone, 224}},
    Variant{Arithmetic::kFp32, {368, kNone, kNone, kNone, kNone, 768}},
};

}  // namespace softfuse::backward::wide
