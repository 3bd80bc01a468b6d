// The backward pass, on any back end.
#pragma once

#include "loss/back_end.h"
#include "loss/plan.h"

namespace softfuse::loss {

void run_backward(const Plan& plan, const Memory& memory, const BackEnd& back_end,
                  const Upstream& upstream, const Gradients& gradients);

}  // namespace softfuse::loss
