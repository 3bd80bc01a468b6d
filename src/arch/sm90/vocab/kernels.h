// The loss's kernels on Hopper.
#pragma once

#include <cstddef>

#include "arch/sm90/gemm/config.h"
#include "ops/vocab/back_end.h"

namespace softfuse::loss::sm90 {

// The logits have a short depth and a long epilogue, and the gradients the reverse.
inline constexpr auto kLogitTeamwork = gemm::Teamwork::kInTurns;
inline constexpr auto kGradientTeamwork = gemm::Teamwork::kTogether;

void launch(const ForwardProduct& product, const gemm::Queue& queue);
void launch(const BackwardProduct& product, const gemm::Queue& queue);
void launch(const GradientProduct& product, const gemm::Queue& queue);

}  // namespace softfuse::loss::sm90
