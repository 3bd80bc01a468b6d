// The GPUs that the portable kernels are compiled for: NVIDIA's, from compute capability 8.0 on.
#pragma once

namespace softfuse::mma {

// For `explain`.
inline constexpr const char* kBackend = "sm80";
inline constexpr const char* kKernel = "sm80 kernel";
inline constexpr const char* kInstruction = "mma.sync";

// Of a pipeline of copies.
inline constexpr int kMinStages = 2;
inline constexpr int kMaxStages = 4;
// The least shared memory that a CTA can have.
inline constexpr int kMinCtaBytes = 99 << 10;
// As many warps of a general kernel as an SM's registers hold, at most.
inline constexpr int kMaxGeneralWarps = 16;

}  // namespace softfuse::mma
