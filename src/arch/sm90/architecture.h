// The registry's entry for Hopper. Each kernel is defined beside its plan.
#pragma once

#include "arch/cuda/device.h"
#include "base/errors.h"
#include "ops/attention/problem.h"

namespace softfuse::sm90 {

extern const AttentionKernel k8BitAttention;
extern const AttentionKernel kAttention;
extern const AttentionKernel kWideAttention;
extern const AttentionBackwardKernel kAttentionBackward;
extern const AttentionBackwardKernel kWideAttentionBackward;
extern const VocabKernel kVocab;

inline std::string refuse_clusters_of(int ctas, const AttentionProblem& problem) {
  return ctas <= problem.max_sms ? "" : text("max_sms is under its clusters' ", ctas, " SMs");
}

// clang-format off
inline constexpr Architecture kArchitecture{
    Backend::kSm90, Device::Kind::kCuda, 9, 9, "9.0 (H100, H200)",
    {&k8BitAttention, &kAttention, &kWideAttention},
    {&kAttentionBackward, &kWideAttentionBackward}, {&kVocab}, cuda::run_rows};
// clang-format on

}  // namespace softfuse::sm90
