// The forward pass, on any back end.
#pragma once

#include "loss/back_end.h"
#include "loss/plan.h"

namespace softfuse::loss {

void run_forward(const Plan& plan, const Memory& memory, const BackEnd& back_end,
                 const Results& results);

}  // namespace softfuse::loss
