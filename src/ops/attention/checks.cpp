#include "ops/attention/checks.h"

#include <algorithm>

#include "ops/attention/mask/checks.h"
#include "ops/kv_cache/checks.h"

namespace softfuse {
namespace {

Band check_band(Window window, bool causal) {
  require(window.left >= -1 && window.right >= -1, "window is (", window.left, ", ", window.right,
          "); each side must be 0 or more, or -1 for unbounded");
  const auto reach = [](int64_t side) { return side < 0 ? Band::kUnbounded : saturate(side); };
  return {reach(window.left), causal ? 0 : reach(window.right)};
}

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

// A boolean one joins the mask later, once it has room for its table.
View<4> check_bias(const Argument& bias, const Argument& q, const Batch& batch) {
  require(!batch.is_packed(), "bias is given with cu_seqlens_q; it is for the dense form only");
  bias.has_type({DType::kBool, DType::kBFloat16, DType::kFloat16, DType::kFloat32, DType::kFloat64})
      .is_beside(q)
      .broadcasts_to({batch.size(), q->shape[2], batch.queries.tokens, batch.keys.tokens},
                     "[B, Hq, Sq, Sk]");
  return bias->dtype == DType::kBool ? View<4>{} : bias.view<4>();
}

void check_precision(std::optional<Precision> precision, const Argument& q) {
  require(precision <= Precision::kFp8, "precision is not one of fp32, tf32 and fp8");
  const bool is_for_floats = precision != Precision::kFp8;
  require(!precision || is_for_floats == (q->dtype == DType::kFloat32),
          "precision is given, but q is ", q->dtype,
          is_for_floats ? "; fp32 and tf32 apply to float32 only"
                        : "; fp8 applies to narrower types only");
}

Dropout check_dropout(const AttentionInputs& inputs, const Argument& q) {
  const double rate = inputs.dropout_p;
  require(0 <= rate && rate < 1, "dropout_p is ", rate, "; it must be at least 0 and under 1");
  require(rate == 0 || inputs.dropout_seed, "dropout_p is given without dropout_seed");
  Dropout dropout;
  dropout.threshold = 2 * static_cast<uint32_t>(rate * 0x1p31);
  dropout.factor = static_cast<float>(0x1p32 / (0x1p32 - dropout.threshold));
  if (const Tensor* tensor = tensor_of(inputs.dropout_seed)) {
    const Argument seed("dropout_seed", *tensor);
    seed.has_type({DType::kInt64}).is_beside(q);
    require(std::ranges::count(seed->shape, 1) == seed.rank(), "dropout_seed has shape ",
            seed->shape, "; it must have one element");
    dropout.seed_tensor = {static_cast<std::byte*>(seed->data), {}, DType::kInt64};
  } else if (inputs.dropout_seed) {
    dropout.seed = std::get<int64_t>(*inputs.dropout_seed);
  }
  return dropout;
}

}  // namespace

AttentionProblem check_operands(const Argument& q, const Argument& k, const char* k_axes,
                                const Argument& v, const char* v_axes, int64_t outer,
                                int rope_dim) {
  AttentionProblem problem;
  problem.heads = q.count(-2, "head count");
  problem.kv_heads = k.count(-2, "head count", 1);
  problem.dim = q.count(-1, "head dim", 1, kMaxHeadDim);
  problem.dim_v = v.count(-1, "head dim", 1, kMaxHeadDim);

  Dims shape = k->shape;
  shape[0] = outer;
  shape[-1] = problem.dim - rope_dim;
  k.has_shape(shape, k_axes);
  shape[-1] = problem.dim_v;
  v.has_shape(shape, v_axes);
  require(problem.heads % problem.kv_heads == 0, "q has ", problem.heads, " heads and ", k.name(),
          " has ", problem.kv_heads, "; the first must be a multiple of the second");

  problem.q = q.view<4>();
  problem.k = k.view<4>();
  problem.v = v.view<4>();
  return problem;
}

int check_max_length(const char* name, std::optional<int64_t> length) {
  require(length.value_or(0) >= 0, name, " is ", length.value_or(0), "; it must not be negative");
  return saturate(length.value_or(INT32_MAX));
}

Offsets check_offset_tensor(const Argument& offsets, const Argument& tokens, int max_length) {
  offsets.has_type(kIndexTypes).is_beside(tokens).has_rank(1, "[B + 1]");
  return {offsets.view<1>(), offsets.count(0, "length", 1) - 1, tokens.count(0, "token count"),
          max_length};
}

void check_score_options(const auto& options, const Argument& q, AttentionProblem& problem) {
  const int64_t heads = q->shape[-2];
  const double scale = options.scale.value_or(1 / std::sqrt(static_cast<double>(q->shape[-1])));
  ScoreModifier& modifier = problem.modifier;
  modifier.scale = check_finite("scale", scale);
  problem.mask.band = check_band(options.window, options.causal);

  if (options.key_spans) check_key_spans(Argument("key_spans", *options.key_spans), q, problem);
  if (options.softcap) {
    modifier.softcap = check_softcap(*options.softcap);
    modifier.scale_over_softcap = ratio_as_float(scale, *options.softcap);
  }
  if (options.alibi_slopes) {
    const Argument slopes("alibi_slopes", *options.alibi_slopes);
    slopes.has_type(kFloatTypes).is_beside(q);
    const Dims per_head{heads};
    const Dims per_sequence{problem.batch.size(), heads};
    require(slopes->shape == per_head || slopes->shape == per_sequence, "alibi_slopes has shape ",
            slopes->shape, "; it must be [Hq] = ", per_head, " or [B, Hq] = ", per_sequence);
    modifier.slopes = slopes.view<2>();
  }
  if (options.sinks) {
    const Argument sinks("sinks", *options.sinks);
    problem.sinks = sinks.has_type(kFloatTypes).is_beside(q).has_shape({heads}, "[Hq]").view<1>();
  }
  check_precision(options.precision, q);
  problem.allows_tf32 = options.precision == Precision::kTf32;
  problem.allows_fp8 = options.precision == Precision::kFp8;
  check_takes_scale("q_scale", options.q_scale, q);
  problem.query_scale = check_scale("q_scale", options.q_scale, q);
  require(options.max_sms.value_or(1) >= 1, "max_sms is ", options.max_sms.value_or(1),
          "; it must be at least 1, or left out");
  problem.max_sms = saturate(options.max_sms.value_or(INT32_MAX));
}
template void check_score_options(const AttentionInputs&, const Argument&, AttentionProblem&);
template void check_score_options(const PagedAttentionInputs&, const Argument&, AttentionProblem&);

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
  q.has_type({DType::kBFloat16, DType::kFloat16, DType::kFloat32, DType::kFloat8E4M3})
      .has_rank(rank, packed ? "[Tq, Hq, D], since cu_seqlens_q is given"
                             : "[B, Sq, Hq, D], or [Tq, Hq, D] with cu_seqlens_q and cu_seqlens_k");
  k.has_type_of(q).is_beside(q).has_rank(rank, k_axes);
  v.has_type_of(q).is_beside(q).has_rank(rank, v_axes);

  AttentionProblem problem = check_operands(q, k, k_axes, v, v_axes, (packed ? k : q)->shape[0]);
  check_takes_scale("k_scale", inputs.k_scale, k);
  check_takes_scale("v_scale", inputs.v_scale, v);
  problem.key_scale = check_scale("k_scale", inputs.k_scale, k);
  problem.value_scale = check_scale("v_scale", inputs.v_scale, v);
  problem.batch = check_batch(inputs, q, k);
  check_score_options(inputs, q, problem);
  if (inputs.bias)
    problem.modifier.bias = check_bias(Argument("bias", *inputs.bias), q, problem.batch);
  if (inputs.mask) check_block_mask(*inputs.mask, q, problem);
  problem.dropout = check_dropout(inputs, q);
  return problem;
}

NamedTensors tensors_of(const AttentionInputs& inputs) {
  return {{"q", inputs.q},
          {"k", inputs.k},
          {"v", inputs.v},
          {"alibi_slopes", inputs.alibi_slopes},
          {"sinks", inputs.sinks},
          {"bias", inputs.bias},
          {"cu_seqlens_q", inputs.cu_seqlens_q},
          {"cu_seqlens_k", inputs.cu_seqlens_k},
          {"key_spans", inputs.key_spans},
          {"mask", inputs.mask ? &inputs.mask->blocks : nullptr},
          {"mask", inputs.mask && inputs.mask->bits ? &*inputs.mask->bits : nullptr},
          {"dropout_seed", tensor_of(inputs.dropout_seed)},
          {"q_scale", tensor_of(inputs.q_scale)},
          {"k_scale", tensor_of(inputs.k_scale)},
          {"v_scale", tensor_of(inputs.v_scale)}};
}

View<3> check_lse(const Argument& lse, const Argument& out) {
  lse.has_type({DType::kFloat32}).is_beside(out);
  const Dims& shape = out->shape;
  if (out.rank() == 4) {
    lse.has_shape({shape[0], shape[2], shape[1]}, "[B, Hq, Sq]");
  } else {
    lse.has_shape({shape[1], shape[0]}, "[Hq, Tq]");
  }
  return lse.view<3>();
}

const Argument& check_out(const Argument& out, const Argument& like, int64_t dim) {
  Dims shape = like->shape;
  shape[-1] = dim;
  return out.is_beside(like).has_shape(shape,
                                       shape.rank() == 4 ? "[B, Sq, Hq, Dv]" : "[Tq, Hq, Dv]");
}

AttentionResults check_results(const AttentionOutputs& outputs, const Argument& like, int64_t dim,
                               NamedTensors inputs, bool has_lse_residual) {
  Outputs all(std::move(inputs));
  const Argument out("out", outputs.out);
  AttentionResults results{check_out(out, like, dim).view<4>(), {}};
  all.write("out", outputs.out);
  if (outputs.lse) results.lse = check_lse(all.write("lse", *outputs.lse), out);
  if (outputs.lse_residual) {
    require(has_lse_residual && outputs.lse,
            "lse_residual is given; only attention has one, and only beside its lse");
    results.lse_residual = check_lse(all.write("lse_residual", *outputs.lse_residual), out);
  }
  return results;
}

}  // namespace softfuse
