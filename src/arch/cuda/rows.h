// The operators that make one pass over rows, on any NVIDIA GPU.
#pragma once

#include "ops/architecture.h"

namespace softfuse::cuda {

void run_rows(RowWork work, Device device, const Context& context);

}  // namespace softfuse::cuda
