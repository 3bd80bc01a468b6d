// Merges the results of attention over two disjoint sets of keys.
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

// The gradients of the four inputs, each with its input's shape and type. `upstream` has those of
// the results; an lse that is unset counts as 0. It needs no workspace.
SOFTFUSE_API void merge_attention_backward(const MergeInputs& inputs,
                                           const AttentionOutputs& upstream,
                                           const MergeInputs& gradients,
                                           const Context& context = {});

// These two check the inputs and run nothing.
SOFTFUSE_API size_t workspace_bytes(const MergeInputs& inputs);
SOFTFUSE_API Explanation explain(const MergeInputs& inputs);

}  // namespace softfuse
