// Raises on bad offsets, lengths and page ids, where core/host_reader.h allows reading them.
#pragma once

#include "attention/problem.h"
#include "softfuse/context.h"
#include "softfuse/tensor.h"

namespace softfuse {

void check_indices(const AttentionProblem& problem, Device device, const Context& context);

}  // namespace softfuse
