// The registry's entry for Hopper. Each kernel is defined beside its plan.
#pragma once

#include "arch/cuda/device.h"

namespace softfuse::sm90 {

extern const AttentionKernel kAttention;
extern const AttentionKernel kWideAttention;
extern const AttentionBackwardKernel kAttentionBackward;
extern const AttentionBackwardKernel kWideAttentionBackward;
extern const VocabKernel kVocab;

// clang-format off
inline constexpr Architecture kArchitecture{
    Backend::kSm90, Device::Kind::kCuda, 9, 9, "9.0 (H100, H200)",
    {&kAttention, &kWideAttention}, {&kAttentionBackward, &kWideAttentionBackward},
    {&kVocab}, cuda::run_rows};
// clang-format on

}  // namespace softfuse::sm90
