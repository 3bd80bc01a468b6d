// The entry points of the dense and packed forms: check, choose a back end, and hand over.
#include "softfuse/attention.h"

#include <algorithm>

#include "attention/checks.h"
#include "attention/dispatch.h"
#include "core/errors.h"

namespace softfuse {
namespace {

Batch check_dense_batch(const AttentionInputs& inputs, const Argument& q, const Argument& k) {
  require(!inputs.max_seqlen_q && !inputs.max_seqlen_k, "max_seqlen_",
          inputs.max_seqlen_q ? 'q' : 'k',
          " is given without cu_seqlens_q and cu_seqlens_k; it belongs to the packed form");
  const int size = q.count(0, "batch size");
  const Batch batch{{{}, size, q.count(1, "length")}, {{}, size, k.count(1, "length")}, {}};
  const int64_t tokens = int64_t{size} * std::max(batch.queries.tokens, batch.keys.tokens);
  require(tokens <= kMaxTokens, "q and k have shapes ", q->shape, " and ", k->shape, ", or ",
          tokens, " tokens; the limit for a call is ", kMaxTokens);
  return batch;
}

Batch check_batch(const AttentionInputs& inputs, const Argument& q, const Argument& k) {
  if (!inputs.cu_seqlens_q || !inputs.cu_seqlens_k) return check_dense_batch(inputs, q, k);
  const Argument queries("cu_seqlens_q", *inputs.cu_seqlens_q);
  const Argument keys("cu_seqlens_k", *inputs.cu_seqlens_k);
  const Batch batch{
      check_offset_tensor(queries, q, check_max_length("max_seqlen_q", inputs.max_seqlen_q)),
      check_offset_tensor(keys, k, check_max_length("max_seqlen_k", inputs.max_seqlen_k)),
      {}};
  keys.has_shape(queries->shape, "[B + 1]");
  return batch;
}

View<4> check_bias(const Argument& bias, const Argument& q, const Batch& batch) {
  require(!batch.is_packed(), "bias is given with cu_seqlens_q; it is for the dense form only");
  bias.has_type({DType::kBool, DType::kBFloat16, DType::kFloat16, DType::kFloat32, DType::kFloat64})
      .is_beside(q)
      .broadcasts_to({batch.size(), q->shape[2], batch.queries.tokens, batch.keys.tokens},
                     "[B, Hq, Sq, Sk]");
  return bias.view<4>();
}

Dispatch check_inputs(const AttentionInputs& inputs) {
  return {check_attention(inputs), inputs.q.device, inputs.backend};
}

AttentionResults check_outputs(const AttentionInputs& inputs, const AttentionOutputs& outputs) {
  const Argument q("q", inputs.q);
  Argument("out", outputs.out).has_type_of(q);
  const AttentionResults results = check_results(outputs, q, inputs.v.shape[-1]);
  check_apart(outputs, "q", inputs.q);
  check_apart(outputs, "k", inputs.k);
  check_apart(outputs, "v", inputs.v);
  check_apart(outputs, "alibi_slopes", inputs.alibi_slopes);
  check_apart(outputs, "sinks", inputs.sinks);
  check_apart(outputs, "bias", inputs.bias);
  check_apart(outputs, "cu_seqlens_q", inputs.cu_seqlens_q);
  check_apart(outputs, "cu_seqlens_k", inputs.cu_seqlens_k);
  return results;
}

}  // namespace

AttentionProblem check_attention(const AttentionInputs& inputs) {
  const bool packed = inputs.cu_seqlens_q.has_value();
  require(packed == inputs.cu_seqlens_k.has_value(), "only cu_seqlens_", packed ? 'q' : 'k',
          " is given; the packed form needs both cu_seqlens_q and cu_seqlens_k");

  const Argument q("q", inputs.q);
  const Argument k("k", inputs.k);
  const Argument v("v", inputs.v);
  const int rank = packed ? 3 : 4;
  const char* k_axes = packed ? "[Tk, Hkv, D]" : "[B, Sk, Hkv, D]";
  const char* v_axes = packed ? "[Tk, Hkv, Dv]" : "[B, Sk, Hkv, Dv]";
  q.has_type(kOperandTypes)
      .has_rank(rank, packed ? "[Tq, Hq, D], since cu_seqlens_q is given"
                             : "[B, Sq, Hq, D], or [Tq, Hq, D] with cu_seqlens_q and cu_seqlens_k");
  k.has_type_of(q).is_beside(q).has_rank(rank, k_axes);
  v.has_type_of(q).is_beside(q).has_rank(rank, v_axes);
  require(!inputs.precision || q->dtype == DType::kFloat32, "precision is given, but q is ",
          q->dtype, "; it applies to float32 only");

  AttentionProblem problem = check_operands(q, k, k_axes, v, v_axes, (packed ? k : q)->shape[0]);
  problem.allows_tf32 = inputs.precision == Precision::kTf32;
  problem.batch = check_batch(inputs, q, k);
  problem.rule = check_score_options(ScoreOptions(inputs), q, problem.batch.size());
  if (inputs.bias) problem.rule.bias = check_bias(Argument("bias", *inputs.bias), q, problem.batch);
  return problem;
}

void attention(const AttentionInputs& inputs, const AttentionOutputs& outputs,
               const Context& context) {
  check_inputs(inputs).run(check_outputs(inputs, outputs), context);
}

size_t workspace_bytes(const AttentionInputs& inputs) {
  return check_inputs(inputs).workspace_bytes();
}

Explanation explain(const AttentionInputs& inputs) { return check_inputs(inputs).explain(); }

}  // namespace softfuse
