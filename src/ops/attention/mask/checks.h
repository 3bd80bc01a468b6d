// The checks of a mask's arguments. The problem has its batch and its heads.
#pragma once

#include "base/argument.h"
#include "ops/attention/mask/packing.h"
#include "ops/attention/problem.h"
#include "softfuse/mask.h"

namespace softfuse {

void check_key_spans(const Argument& spans, const Argument& q, AttentionProblem& problem);

void check_block_mask(const BlockMask& mask, const Argument& q, AttentionProblem& problem);

// For a boolean tensor that broadcasts to four axes. It has nowhere to write yet.
MaskPacking packing_of(const Argument& keep);

// Adds the table that the packing will make, without its addresses. Returns its index.
int add_table(const MaskPacking& packing, Mask& mask);

}  // namespace softfuse
