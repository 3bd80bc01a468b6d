// The entry points of paged attention. Its kernels are those of dense attention, with a page table.
#include "api/fp8_call.h"
#include "ops/attention/checks.h"
#include "ops/kv_cache/checks.h"

namespace softfuse {
namespace {

void check_sequences(const PagedAttentionInputs& inputs, bool are_offsets, const Argument& q,
                     AttentionProblem& problem) {
  const Offsets queries =
      check_offset_tensor(Argument("cu_seqlens_q", inputs.cu_seqlens_q), q,
                          check_max_length("max_seqlen_q", inputs.max_seqlen_q));
  const Argument lengths(are_offsets ? "cu_seqlens_k" : "seqlens_k", inputs.seqlens_k);
  lengths.has_type(kIndexTypes).is_beside(q);
  are_offsets ? lengths.has_shape({queries.sequences + int64_t{1}}, "[B + 1]")
              : lengths.has_shape({queries.sequences}, "[B]");
  const Argument table("block_table", inputs.block_table);
  table.has_type(kIndexTypes).is_beside(q).has_rank(2, "[B, max_pages]");
  const int entries = table.count(1, "width");
  table.has_shape({queries.sequences, entries}, "[B, max_pages]");

  const Dims& cache = inputs.k_cache.shape;
  problem.pages = {table.view<2>(), Divisor(static_cast<int>(cache[1])),
                   static_cast<int>(cache[0])};
  const Offsets keys{{},
                     queries.sequences,
                     saturate(entries * cache[1]),
                     check_max_length("max_seqlen_k", inputs.max_seqlen_k)};
  problem.batch = {queries, keys, lengths.view<1>(), are_offsets};
}

void check_query_bias(const Argument& bias, const Argument& q, AttentionProblem& problem) {
  bias.has_type(kFloatTypes).is_beside(q);
  if (bias.rank() != 2) {
    constexpr const char* kAxes = "[queries, new keys] or [B, queries, new keys]";
    bias.has_rank(3, kAxes);
    bias.has_shape({problem.batch.size(), bias->shape[1], bias->shape[2]}, kAxes);
  }
  if (bias.is_empty()) return;
  ScoreModifier& modifier = problem.modifier;
  modifier.bias = bias.view<4>();
  std::swap(modifier.bias.stride_bytes[0], modifier.bias.stride_bytes[1]);
  modifier.bias_is_between_queries = true;
  modifier.bias_rows = bias.count(-2, "height");
  modifier.bias_columns = bias.count(-1, "width");
}

// Returns its columns.
int check_rope_cache(const PagedAttentionInputs& inputs, const Argument& q, const Argument& k) {
  if (!inputs.k_rope_cache) return 0;
  constexpr const char* kAxes = "[pages, page_size, Hkv, Dr]";
  require(
      has_token_scales(inputs),
      "k_rope_cache is given, but k_scale has no scale for each token; it goes with those only");
  const Argument rope("k_rope_cache", *inputs.k_rope_cache);
  require(!is_float8(q->dtype), "k_rope_cache is given, but q is FP8; it needs a 16-bit q");
  rope.has_type_of(q).is_beside(q).has_rank(4, kAxes);
  const int columns = rope.count(3, "width", 1, q->shape[2] - 1);
  rope.has_shape({k->shape[0], k->shape[1], k->shape[2], columns}, kAxes);
  require(k->shape[3] % kVecWidth == 0, "k_cache has ", k->shape[3],
          " columns; before those of k_rope_cache it must have a multiple of ", kVecWidth);
  return columns;
}

void check_scales(const PagedAttentionInputs& inputs, const Argument& k, const Argument& v,
                  AttentionProblem& problem) {
  check_takes_scale("k_scale", inputs.k_scale, k);
  check_takes_scale("v_scale", inputs.v_scale, v);
  problem.out_scale = check_scale("out_scale", inputs.out_scale, k);
  if (!has_token_scales(inputs)) {
    problem.key_scale = check_scale("k_scale", inputs.k_scale, k);
    problem.value_scale = check_scale("v_scale", inputs.v_scale, k);
    return;
  }
  problem.scaled_keys = {
      check_token_scales("k_scale", inputs.k_scale, k), static_cast<int>(k->shape[3]),
      inputs.k_rope_cache ? Argument("k_rope_cache", *inputs.k_rope_cache).view<4>() : View<4>{}};
  problem.scaled_values = {check_token_scales("v_scale", inputs.v_scale, v), problem.dim_v, {}};
}

}  // namespace

AttentionProblem check_paged_inputs(const PagedAttentionInputs& inputs, KeyCounts counts) {
  const Argument q("q", inputs.q);
  const Argument k("k_cache", inputs.k_cache);
  const Argument v("v_cache", inputs.v_cache);
  q.has_type({DType::kBFloat16, DType::kFloat16, DType::kFloat8E4M3}).has_rank(3, "[Tq, Hq, D]");
  check_caches(k, v, q);
  const int rope_dim = check_rope_cache(inputs, q, k);
  AttentionProblem problem =
      check_operands(q, k, rope_dim > 0 ? "[pages, page_size, Hkv, D - Dr]" : kKeyCacheAxes, v,
                     kValueCacheAxes, k->shape[0], rope_dim);
  check_sequences(inputs, counts == KeyCounts::kOffsets, q, problem);
  check_score_options(inputs, q, problem);
  if (inputs.qq_bias) check_query_bias(Argument("qq_bias", *inputs.qq_bias), q, problem);
  check_scales(inputs, k, v, problem);

  require(inputs.num_splits.value_or(1) >= 1, "num_splits is ", inputs.num_splits.value_or(1),
          "; it must be at least 1, or left out");
  problem.splitting = {saturate(inputs.num_splits.value_or(0)), inputs.batch_invariant};
  return problem;
}

AttentionResults check_paged_outputs(const PagedAttentionInputs& inputs,
                                     const AttentionOutputs& outputs) {
  const Argument out("out", outputs.out);
  out.has_type({result_type(inputs.q.dtype, out->dtype), DType::kFloat8E4M3, DType::kFloat8E5M2});
  check_takes_scale("out_scale", inputs.out_scale, out);
  return check_results(outputs, Argument("q", inputs.q), inputs.v_cache.shape[-1],
                       {{"q", inputs.q},
                        {"k_cache", inputs.k_cache},
                        {"v_cache", inputs.v_cache},
                        {"block_table", inputs.block_table},
                        {"cu_seqlens_q", inputs.cu_seqlens_q},
                        {"seqlens_k", inputs.seqlens_k},
                        {"alibi_slopes", inputs.alibi_slopes},
                        {"sinks", inputs.sinks},
                        {"qq_bias", inputs.qq_bias},
                        {"key_spans", inputs.key_spans},
                        {"key_indices", inputs.key_indices},
                        {"k_rope_cache", inputs.k_rope_cache},
                        {"q_scale", tensor_of(inputs.q_scale)},
                        {"k_scale", tensor_of(inputs.k_scale)},
                        {"v_scale", tensor_of(inputs.v_scale)},
                        {"out_scale", tensor_of(inputs.out_scale)}});
}

void run(const PagedAttentionInputs& inputs, KeyCounts counts, DType out_type,
         const Provider<AttentionOutputs>& provide) {
  with_forward_call(check_paged_inputs(inputs, counts), inputs, out_type, [&](auto& call) {
    call.run(check_paged_outputs(inputs, provide(call.workspace_bytes(), call.context)));
  });
}

void paged_attention(const PagedAttentionInputs& inputs, const AttentionOutputs& outputs,
                     const Context& context) {
  run(inputs, KeyCounts::kLengths, outputs.out.dtype, given(outputs, context));
}

size_t workspace_bytes(const PagedAttentionInputs& inputs) {
  return workspace_bytes_of(check_paged_inputs(inputs), inputs);
}

Explanation explain(const PagedAttentionInputs& inputs) {
  return explanation_of(check_paged_inputs(inputs), inputs);
}

}  // namespace softfuse
