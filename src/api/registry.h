// Which back end serves a device.
#pragma once

#include <optional>

#include "base/hardware.h"
#include "softfuse/tensor.h"

namespace softfuse {

// Entry points test this with `if constexpr`, so a build without CUDA needs no stand-ins.
inline constexpr bool kWithCuda = SOFTFUSE_WITH_CUDA;

// Throws, and says why, if no back end serves the device or the forced one does not.
Hardware choose_backend(Device device, std::optional<Backend> forced);

}  // namespace softfuse
