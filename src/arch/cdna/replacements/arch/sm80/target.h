// The GPUs that the portable kernels are compiled for: AMD's gfx942 and gfx950.
#pragma once

namespace softfuse::mma {

inline constexpr const char* kBackend = "cdna";
inline constexpr const char* kKernel = "cdna kernel";
inline constexpr const char* kInstruction = "MFMA";

// Copies do not run in the background, so a second stage would only take the room of another CTA.
inline constexpr int kMinStages = 1;
inline constexpr int kMaxStages = 1;
inline constexpr int kMinCtaBytes = 63 << 10;
// A wave then has all 512 registers of its SIMD, and spills none.
inline constexpr int kMaxGeneralWarps = 8;

}  // namespace softfuse::mma
