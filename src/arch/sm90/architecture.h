// The registry's entry for Hopper. Each kernel is defined beside its plan.
#pragma once

#include <array>

#include "arch/cuda/rows.h"
#include "ops/architecture.h"

namespace softfuse::sm90 {

extern const AttentionKernel kAttention;
extern const AttentionKernel kWideAttention;
extern const AttentionBackwardKernel kAttentionBackward;
extern const AttentionBackwardKernel kWideAttentionBackward;
extern const VocabKernel kVocab;

inline constexpr std::array kAttentionKernels{&kAttention, &kWideAttention};
inline constexpr std::array kAttentionBackwardKernels{&kAttentionBackward, &kWideAttentionBackward};
inline constexpr std::array kVocabKernels{&kVocab};
inline constexpr Architecture kArchitecture{Backend::kSm90,
                                            Device::Kind::kCuda,
                                            9,
                                            9,
                                            "9.0 (H100, H200)",
                                            kAttentionKernels,
                                            kAttentionBackwardKernels,
                                            kVocabKernels,
                                            cuda::run_rows};

}  // namespace softfuse::sm90
