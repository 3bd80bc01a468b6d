// The registry's entry for AMD's Instinct GPUs. They run the portable kernels.
#pragma once

#include "arch/sm80/architecture.h"

namespace softfuse::cdna {

// clang-format off
inline constexpr Architecture kArchitecture{
    Backend::kCdna, Device::Kind::kCuda, 9, 9, "9.4 or 9.5 (MI300, MI350)",
    {&sm80::kAttention}, {&sm80::kAttentionBackward}, {&sm80::kVocab}, cuda::run_rows};
// clang-format on

}  // namespace softfuse::cdna
