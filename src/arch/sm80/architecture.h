// The registry's entry for Ampere and later GPUs. Each kernel is defined beside its plan.
#pragma once

#include <climits>

#include "arch/cuda/device.h"

namespace softfuse::sm80 {

extern const AttentionKernel kAttention;
extern const AttentionBackwardKernel kAttentionBackward;
extern const VocabKernel kVocab;

// clang-format off
inline constexpr Architecture kArchitecture{
    Backend::kSm80, Device::Kind::kCuda, 8, INT_MAX, "8.0 or later (A100, RTX 30 series)",
    {&kAttention}, {&kAttentionBackward}, {&kVocab}, cuda::run_rows};
// clang-format on

}  // namespace softfuse::sm80
