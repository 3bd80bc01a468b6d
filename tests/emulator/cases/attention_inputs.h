// Tiny problems of dense and packed attention, for both passes.
#pragma once

#include "arch/cuda/attention/variants.h"
#include "cases/compare.h"
#include "softfuse/paged.h"

namespace softfuse::emulator {

struct HeadDims {
  int64_t qk;
  int64_t v;
};

// Rows of more bytes than any kernel holds at once: three slices, and two parts.
inline HeadDims wide_head_dims(Arithmetic arithmetic) {
  const int element_bytes = size_of(dtype_of(arithmetic));
  return {560 / element_bytes, 528 / element_bytes};
}

inline constexpr int64_t kHeads = 2;
inline constexpr int64_t kKvHeads = 1;

// Causal. There are several tiles of queries and of keys, both whole and short, and the pipeline
// goes round its stages.
AttentionInputs dense_inputs(Tensors& tensors, Arithmetic arithmetic, HeadDims dims,
                             int64_t queries = 70, int64_t keys = 200);

// Causal, with a sequence of one query and one of none.
AttentionInputs packed_inputs(Tensors& tensors, Arithmetic arithmetic, HeadDims dims);

// The first few keys, and a window that moves with the query.
Tensor key_spans_for(Tensors& tensors, const Tensor& q);

// Every option that a kernel for these scores serves, but for a bias in the packed form.
void add_score_options(Tensors& tensors, cuda::Scores scores, AttentionInputs& inputs);

AttentionOutputs run_forward(Tensors& tensors, const AttentionInputs& inputs);

// Two sequences, whose pages lie in reverse order. The first has one query and 37 keys.
PagedAttentionInputs paged_inputs(Tensors& tensors, DType dtype, DType cache_dtype, HeadDims dims,
                                  int queries, int keys = 200);

void run_paged(Tensors& tensors, const PagedAttentionInputs& inputs, DType out_dtype);

}  // namespace softfuse::emulator
