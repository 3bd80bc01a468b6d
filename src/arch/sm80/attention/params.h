// What the host hands to the forward kernels for Ampere and later GPUs.
#pragma once

#include "arch/cuda/attention/params.h"
#include "arch/sm80/attention/variants.h"

namespace softfuse::sm80 {

struct ForwardParams : cuda::CommonParams {
  int stages;
  bool pages_are_vectorized;  // Of eight elements
};

// Each is compiled in a file of its own. FP8 pages take the general kernel.
template <int kVariant, Scores kScores>
void launch_forward(const ForwardParams& params, void* stream);

}  // namespace softfuse::sm80
