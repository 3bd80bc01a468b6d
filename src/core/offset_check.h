// Raises on the offsets that sequence.h would turn into NaN.
#pragma once

#include "math/sequence.h"
#include "softfuse/context.h"
#include "softfuse/tensor.h"

namespace softfuse {

// Always on the CPU. On a GPU it has to wait for the stream, so it runs only when SOFTFUSE_CHECK=1
// and no graph is being captured.
void check_offsets(const Batch& batch, Device device, const Context& context);

}  // namespace softfuse
