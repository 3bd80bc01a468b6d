// Hopper's own kernels are not emulated, so its entry in the registry runs on no device.
#pragma once

#include "ops/architecture.h"

namespace softfuse::sm90 {

inline constexpr Architecture kArchitecture{
    Backend::kSm90, Device::Kind::kCuda, 0, 0, "9.0, on a real GPU", {}, {}, {}, nullptr};

}  // namespace softfuse::sm90
