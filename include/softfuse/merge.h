// Joins the results of attention over two disjoint sets of keys.
#pragma once

#include "softfuse/attention.h"
#include "softfuse/context.h"
#include "softfuse/export.h"
#include "softfuse/tensor.h"

namespace softfuse {

// Both sides are in the layout of AttentionOutputs, dense or packed.
struct MergeInputs {
  Tensor out_a;
  Tensor lse_a;
  Tensor out_b;
  Tensor lse_b;
};

SOFTFUSE_API void merge_attention(const MergeInputs& inputs, const AttentionOutputs& outputs,
                                  const Context& context = {});

// These two check the inputs and run nothing.
SOFTFUSE_API size_t workspace_bytes(const MergeInputs& inputs);
SOFTFUSE_API Explanation explain(const MergeInputs& inputs);

}  // namespace softfuse
