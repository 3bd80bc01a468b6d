// The merge on the CPU, whose rows are too long to take eight values at a time.
#pragma once

#include "arch/cpu/isa.h"
#include "ops/merge/kernels.h"

namespace softfuse::cpu {

// The most rows of one call: 16 tokens of 32 heads, whose lse fill a cache line for each head.
inline constexpr int kMergeRows = 512;

template <Isa kIsa>
void merge_rows(const MergeProblem& problem, int64_t first, int rows);

}  // namespace softfuse::cpu
