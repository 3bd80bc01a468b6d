// The merge on the CPU, whose rows are too long to take eight values at a time.
#pragma once

#include "arch/cpu/isa.h"
#include "ops/merge/kernels.h"

namespace softfuse::cpu {

template <Isa kIsa>
void merge_rows(const MergeProblem& problem, int64_t first, int64_t end);

}  // namespace softfuse::cpu
