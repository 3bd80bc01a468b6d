// What a launch asks about the thread's current context.
#pragma once

#include <cstdint>

namespace softfuse::cuda {

// Whether a kernel on the current device can use programmatic dependent launch.
bool supports_pdl();

// No other context of this process ever has the same.
uint64_t current_context_id();

}  // namespace softfuse::cuda
