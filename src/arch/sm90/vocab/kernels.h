// The loss's kernels on Hopper.
#pragma once

#include <cstddef>

#include "arch/sm90/gemm/config.h"
#include "ops/vocab/back_end.h"

namespace softfuse::vocab::sm90 {

// The logits have a short depth and a long epilogue, and the gradients the reverse.
inline constexpr auto kLogitSchedule = gemm::KernelSchedule::kPingPong;
inline constexpr auto kGradientSchedule = gemm::KernelSchedule::kCooperative;

void launch(const ForwardGemm& gemm, const gemm::Queue& queue);
void launch(const BackwardGemm& gemm, const gemm::Queue& queue);
void launch(const GradientGemm& gemm, const gemm::Queue& queue);

}  // namespace softfuse::vocab::sm90
