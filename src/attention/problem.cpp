#include "attention/problem.h"

#include <algorithm>
#include <cfloat>
#include <cmath>

#include "core/argument.h"
#include "core/errors.h"

namespace softfuse {
namespace {

int saturate(int64_t count) { return static_cast<int>(std::min<int64_t>(count, INT32_MAX)); }

Offsets check_offset_tensor(const Argument& offsets, const Argument& tokens, const char* max_name,
                            std::optional<int64_t> max_length) {
  offsets.has_type(kIndexTypes).is_beside(tokens).has_rank(1, "[B + 1]");
  require(max_length.value_or(0) >= 0, max_name, " is ", max_length.value_or(0),
          "; it must not be negative");
  return {offsets.view<1>(), offsets.count(0, "length", 1) - 1, tokens.count(0, "token count"),
          saturate(max_length.value_or(INT32_MAX))};
}

Batch check_batch(const AttentionInputs& inputs, const Argument& q, const Argument& k) {
  if (!inputs.cu_seqlens_q) {
    require(!inputs.max_seqlen_q && !inputs.max_seqlen_k, "max_seqlen_",
            inputs.max_seqlen_q ? 'q' : 'k',
            " is given without cu_seqlens_q and cu_seqlens_k; it belongs to the packed form");
    const int size = q.count(0, "batch size");
    const Batch batch{{{}, size, q.count(1, "length")}, {{}, size, k.count(1, "length")}};
    const int64_t tokens = int64_t{size} * std::max(batch.queries.tokens, batch.keys.tokens);
    require(tokens <= kMaxTokens, "q and k have shapes ", q->shape, " and ", k->shape, ", or ",
            tokens, " tokens; the limit for a call is ", kMaxTokens);
    return batch;
  }
  const Argument queries("cu_seqlens_q", *inputs.cu_seqlens_q);
  const Argument keys("cu_seqlens_k", *inputs.cu_seqlens_k);
  const Batch batch{check_offset_tensor(queries, q, "max_seqlen_q", inputs.max_seqlen_q),
                    check_offset_tensor(keys, k, "max_seqlen_k", inputs.max_seqlen_k)};
  keys.has_shape(queries->shape, "[B + 1]");
  return batch;
}

Band check_band(Window window, bool causal) {
  require(window.left >= -1 && window.right >= -1, "window is (", window.left, ", ", window.right,
          "); each side must be 0 or more, or -1 for unbounded");
  const auto reach = [](int64_t side) { return side < 0 ? Band::kUnbounded : saturate(side); };
  return {reach(window.left), causal ? 0 : reach(window.right)};
}

ScoreRule check_rule(const AttentionInputs& inputs, const Argument& q, const Batch& batch) {
  const int64_t heads = q->shape[-2];
  const double scale = inputs.scale.value_or(1 / std::sqrt(static_cast<double>(q->shape[-1])));
  require(std::abs(scale) <= FLT_MAX, "scale is ", scale, "; it must be finite in float32");
  ScoreRule rule;
  rule.scale = static_cast<float>(scale);
  rule.band = check_band(inputs.window, inputs.causal);

  if (inputs.softcap) {
    const double cap = *inputs.softcap;
    require(FLT_MIN <= cap && cap <= FLT_MAX, "softcap is ", cap,
            "; it must be positive and finite in float32, or left out");
    rule.softcap = static_cast<float>(cap);
    rule.scale_over_softcap =
        static_cast<float>(std::clamp<double>(scale / cap, -FLT_MAX, FLT_MAX));
  }
  if (inputs.alibi_slopes) {
    const Argument slopes("alibi_slopes", *inputs.alibi_slopes);
    slopes.has_type(kFloatTypes).is_beside(q);
    const Dims per_head{heads};
    const Dims per_sequence{batch.size(), heads};
    require(slopes->shape == per_head || slopes->shape == per_sequence, "alibi_slopes has shape ",
            slopes->shape, "; it must be [Hq] = ", per_head, " or [B, Hq] = ", per_sequence);
    rule.slopes = slopes.view<2>();
  }
  if (inputs.sinks) {
    const Argument sinks("sinks", *inputs.sinks);
    rule.sinks = sinks.has_type(kFloatTypes).is_beside(q).has_shape({heads}, "[Hq]").view<1>();
  }
  if (inputs.bias) {
    require(!batch.is_packed(), "bias is given with cu_seqlens_q; it is for the dense form only");
    const Argument bias("bias", *inputs.bias);
    bias.has_type(
            {DType::kBool, DType::kBFloat16, DType::kFloat16, DType::kFloat32, DType::kFloat64})
        .is_beside(q)
        .broadcasts_to({batch.size(), heads, batch.queries.tokens, batch.keys.tokens},
                       "[B, Hq, Sq, Sk]");
    // Without keys, no element of it may be read.
    if (batch.keys.tokens > 0) rule.bias = bias.view<4>();
  }
  return rule;
}

}  // namespace

AttentionProblem check_inputs(const AttentionInputs& inputs) {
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

  AttentionProblem problem;
  problem.heads = q.count(-2, "head count");
  problem.kv_heads = k.count(-2, "head count", 1);
  problem.dim = q.count(-1, "head size", 1, kMaxHeadSize);
  problem.dim_v = v.count(-1, "head size", 1, kMaxHeadSize);

  Dims shape = k->shape;
  if (!packed) shape[0] = q->shape[0];
  shape[-1] = problem.dim;
  k.has_shape(shape, k_axes);
  shape[-1] = problem.dim_v;
  v.has_shape(shape, v_axes);
  require(problem.heads % problem.kv_heads == 0, "q has ", problem.heads, " heads and k has ",
          problem.kv_heads, "; the first must be a multiple of the second");

  problem.q = q.view<4>();
  problem.k = k.view<4>();
  problem.v = v.view<4>();
  problem.batch = check_batch(inputs, q, k);
  problem.rule = check_rule(inputs, q, problem.batch);
  return problem;
}

AttentionResults check_outputs(const AttentionInputs& inputs, const AttentionOutputs& outputs) {
  Dims shape = inputs.q.shape;
  shape[-1] = inputs.v.shape[-1];
  const AttentionResults results = check_results(outputs, shape, Argument("q", inputs.q));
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

}  // namespace softfuse
