// The backward pass, on any back end.
#pragma once

#include "ops/vocab/back_end.h"
#include "ops/vocab/plan.h"

namespace softfuse::vocab {

void run_backward(const Plan& plan, const Memory& memory, const BackEnd& back_end,
                  const Upstream& upstream, const Gradients& gradients);

}  // namespace softfuse::vocab
