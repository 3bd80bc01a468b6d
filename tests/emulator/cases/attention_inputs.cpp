#include "cases/attention_inputs.h"

#include <numeric>

namespace softfuse::emulator {

AttentionInputs dense_inputs(Tensors& tensors, Arithmetic arithmetic, HeadDims dims,
                             int64_t queries, int64_t keys) {
  const DType dtype = dtype_of(arithmetic);
  return {.q = tensors.normal(dtype, {1, queries, kHeads, dims.qk}),
          .k = tensors.normal(dtype, {1, keys, kKvHeads, dims.qk}),
          .v = tensors.normal(dtype, {1, keys, kKvHeads, dims.v}),
          .causal = true,
          .precision = precision_of(arithmetic)};
}

AttentionInputs packed_inputs(Tensors& tensors, Arithmetic arithmetic, HeadDims dims) {
  const DType dtype = dtype_of(arithmetic);
  const std::vector query_offsets{0, 1, 1, 71, 90};
  const std::vector key_offsets{0, 40, 45, 155, 174};
  return {.q = tensors.normal(dtype, {query_offsets.back(), kHeads, dims.qk}),
          .k = tensors.normal(dtype, {key_offsets.back(), kKvHeads, dims.qk}),
          .v = tensors.normal(dtype, {key_offsets.back(), kKvHeads, dims.v}),
          .causal = true,
          .cu_seqlens_q = tensors.indices(query_offsets),
          .cu_seqlens_k = tensors.indices(key_offsets),
          .precision = precision_of(arithmetic)};
}

Tensor key_spans_for(Tensors& tensors, const Tensor& q) {
  const int64_t queries = q.shape[-3];
  std::vector<int> edges;
  for (int query = 0; query < queries; ++query)
    edges.insert(edges.end(), {0, 3, query + 25, query + 160});
  const Tensor flat = tensors.indices(edges);
  const Dims shape = q.shape.rank() == 4 ? Dims{1, queries, 2, 2} : Dims{queries, 2, 2};
  return Tensor::contiguous(flat.data, flat.dtype, shape, flat.device);
}

void add_score_options(Tensors& tensors, cuda::Scores scores, AttentionInputs& inputs) {
  if (scores == cuda::Scores::kPlain) return;
  inputs.key_spans = key_spans_for(tensors, inputs.q);
  inputs.dropout_p = 0.1;
  inputs.dropout_seed = 5;
  if (scores == cuda::Scores::kMasked) return;
  inputs.window.left = 150;
  inputs.softcap = 4;
  inputs.alibi_slopes = tensors.normal(DType::kFloat32, {kHeads}, 0.01F);
  inputs.sinks = tensors.normal(inputs.q.dtype, {kHeads});
  if (inputs.cu_seqlens_q) return;
  inputs.bias = tensors.normal(inputs.q.dtype, {inputs.q.shape[1], inputs.k.shape[1]});
}

AttentionOutputs run_forward(Tensors& tensors, const AttentionInputs& inputs) {
  const Dims& q = inputs.q.shape;
  Dims out_shape = q;
  out_shape[-1] = inputs.v.shape[-1];
  const Dims lse_shape = inputs.cu_seqlens_q ? Dims{q[1], q[0]} : Dims{q[0], q[2], q[1]};
  const AttentionOutputs outputs{tensors.output("out", inputs.q.dtype, out_shape),
                                 tensors.output("lse", DType::kFloat32, lse_shape),
                                 tensors.poisoned(DType::kFloat32, lse_shape)};
  attention(inputs, outputs, tensors.workspace(workspace_bytes(inputs)));
  return outputs;
}

PagedAttentionInputs paged_inputs(Tensors& tensors, DType dtype, DType cache_dtype, HeadDims dims,
                                  int queries, int keys) {
  constexpr int kPageSize = 16;
  const int64_t table_columns = ceil_div(keys, kPageSize);
  std::vector<int> pages(2 * table_columns);
  std::iota(pages.rbegin(), pages.rend(), 0);
  const Tensor table = tensors.indices(pages);
  return {
      .q = tensors.normal(dtype, {1 + queries, kHeads, dims.qk}),
      .k_cache = tensors.normal(cache_dtype, {std::ssize(pages), kPageSize, kKvHeads, dims.qk}),
      .v_cache = tensors.normal(cache_dtype, {std::ssize(pages), kPageSize, kKvHeads, dims.v}),
      .block_table = Tensor::contiguous(table.data, table.dtype, {2, table_columns}, table.device),
      .cu_seqlens_q = tensors.indices({0, 1, 1 + queries}),
      .seqlens_k = tensors.indices({37, keys})};
}

void run_paged(Tensors& tensors, const PagedAttentionInputs& inputs, DType out_dtype) {
  const int64_t queries = inputs.q.shape[0];
  const AttentionOutputs outputs{
      tensors.output("out", out_dtype, {queries, kHeads, inputs.v_cache.shape[-1]}),
      tensors.output("lse", DType::kFloat32, {kHeads, queries})};
  paged_attention(inputs, outputs, tensors.workspace(workspace_bytes(inputs)));
}

}  // namespace softfuse::emulator
