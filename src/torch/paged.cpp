#include <algorithm>
#include <array>

#include "api/for_binding.h"
#include "call.h"
#include "results.h"

namespace softfuse::binding {
namespace {

// A scale is two arguments, of which at most one is given.
const std::string kCacheScales =
    "Tensor? k_scale, float? k_scale_number, Tensor? v_scale, float? v_scale_number";

std::optional<Scale> take_scale(Call& call, const char* name) {
  const auto tensor = call.take_optional_tensor(name);
  const auto number = call.take<std::optional<double>>();
  if (tensor) return *tensor;
  return number ? std::optional<Scale>(*number) : std::nullopt;
}

const std::string kArguments =
    "(Tensor q, Tensor k_cache, Tensor v_cache, Tensor block_table, Tensor cu_seqlens_q, "
    "Tensor seqlens_k, SymInt? max_seqlen_q, SymInt? max_seqlen_k, bool causal, float? scale, "
    "int window_left, int window_right, float? softcap, Tensor? alibi_slopes, Tensor? sinks, "
    "Tensor? qq_bias, " +
    kCacheScales +
    ", Tensor? out_scale, float? out_scale_number, int? num_splits, bool batch_invariant, "
    "int? backend, bool return_lse";

PagedAttentionInputs take_inputs(Call& call) {
  return {.q = call.take_tensor("q"),
          .k_cache = call.take_tensor("k_cache"),
          .v_cache = call.take_tensor("v_cache"),
          .block_table = call.take_tensor("block_table"),
          .cu_seqlens_q = call.take_tensor("cu_seqlens_q"),
          .seqlens_k = call.take_tensor("seqlens_k"),
          .max_seqlen_q = call.take<std::optional<int64_t>>(),
          .max_seqlen_k = call.take<std::optional<int64_t>>(),
          .causal = call.take<bool>(),
          .scale = call.take<std::optional<double>>(),
          .window = {call.take<int64_t>(), call.take<int64_t>()},
          .softcap = call.take<std::optional<double>>(),
          .alibi_slopes = call.take_optional_tensor("alibi_slopes"),
          .sinks = call.take_optional_tensor("sinks"),
          .qq_bias = call.take_optional_tensor("qq_bias"),
          .k_scale = take_scale(call, "k_scale"),
          .v_scale = take_scale(call, "v_scale"),
          .out_scale = take_scale(call, "out_scale"),
          .num_splits = call.take<std::optional<int64_t>>(),
          .batch_invariant = call.take<bool>(),
          .backend = call.take_choice<Backend>()};
}

template <KeyCounts kCounts>
void run(Call& call) {
  const PagedAttentionInputs inputs = take_inputs(call);
  const bool return_lse = call.take<bool>();
  call.check_arguments();
  const size_t scratch_bytes = workspace_bytes(inputs, kCounts);
  const Tensor& q = inputs.q;
  const AttentionOutputs outputs{
      call.add_result_like(q, inputs.v_cache.shape[-1]),
      call.add_optional_result(return_lse, lse_shape(q), DType::kFloat32, q.device)};
  call.run(q.device, scratch_bytes,
           [&](const Context& context) { paged_attention(inputs, kCounts, outputs, context); });
}

// PyTorch's compiler takes no `Tensor?` from an operator that writes.
void run_into(Call& call) {
  const PagedAttentionInputs inputs = take_inputs(call);
  const bool return_lse = call.take<bool>();
  const Tensor out = call.take_tensor("out");
  call.check_arguments();
  const size_t scratch_bytes = workspace_bytes(inputs);
  const AttentionOutputs outputs{out, add_lse_if(return_lse, call, inputs.q)};
  call.run(inputs.q.device, scratch_bytes,
           [&](const Context& context) { paged_attention(inputs, outputs, context); });
}

void run_uniform_step(Call& call) {
  UniformStep step{{call.take_tensor("q"),
                    call.take_tensor("k_cache"),
                    call.take_tensor("v_cache"),
                    {},
                    {},
                    {}}};
  step.sequences = call.take<int64_t>();
  step.block_table = call.take_optional_tensor("block_table");
  const auto lengths = call.take_optional_tensor("cache_seqlens");
  step.cache_seqlens = call.take<int64_t>();
  if (lengths) step.cache_seqlens = *lengths;
  step.k = call.take_optional_tensor("k");
  step.v = call.take_optional_tensor("v");
  PagedAttentionInputs& inputs = step.attention;
  inputs.causal = call.take<bool>();
  inputs.scale = call.take<std::optional<double>>();
  inputs.window = {call.take<int64_t>(), call.take<int64_t>()};
  inputs.softcap = call.take<std::optional<double>>();
  inputs.alibi_slopes = call.take_optional_tensor("alibi_slopes");
  inputs.num_splits = call.take<std::optional<int64_t>>();
  const bool return_lse = call.take<bool>();
  call.check_arguments();

  // out has an axis of sequences, which saves the host a view.
  const size_t scratch_bytes = workspace_bytes(step);
  const Tensor& q = inputs.q;
  const auto [tokens, heads, columns] = std::array{q.shape[0], q.shape[1], inputs.v_cache.shape[3]};
  const int64_t queries = tokens / std::max<int64_t>(step.sequences, 1);
  void* const out =
      call.add_result({step.sequences, queries, heads, columns}, q.dtype, q.device).data;
  const AttentionOutputs outputs{
      Tensor::contiguous(out, q.dtype, {tokens, heads, columns}, q.device),
      call.add_optional_result(return_lse, lse_shape(q), DType::kFloat32, q.device)};
  call.run(q.device, scratch_bytes,
           [&](const Context& context) { append_and_attend(step, outputs, context); });
}

std::string write_arguments(const std::string& caches) {
  return "(Tensor k, Tensor v, " + caches + ", Tensor slots, " + kCacheScales + ")";
}

CacheWrite take_write(Call& call) {
  return {call.take_tensor("k"),       call.take_tensor("v"),     call.take_tensor("k_cache"),
          call.take_tensor("v_cache"), call.take_tensor("slots"), take_scale(call, "k_scale"),
          take_scale(call, "v_scale")};
}

template <Caches kWritten>
void run_write(Call& call) {
  const CacheWrite write = take_write(call);
  call.check_arguments();
  call.run(write.k.device, 0,
           [&](const Context& context) { write_kv_cache(write, kWritten, context); });
}

const Operator kOperators[] = {
    {"paged_attention", kArguments + ") -> (Tensor, Tensor?)", boxed<run<KeyCounts::kLengths>>},
    {"paged_attention_by_offsets", kArguments + ") -> (Tensor, Tensor?)",
     boxed<run<KeyCounts::kOffsets>>},
    {"paged_attention_into", kArguments + ", Tensor(a!) out) -> Tensor", boxed<run_into>},
    {"explain_paged_attention", kArguments + ") -> " + kExplanationSchema,
     boxed<describe<take_inputs>>},
    {"append_and_attend",
     "(Tensor q, Tensor(a!) k_cache, Tensor(b!) v_cache, int sequences, Tensor? block_table, "
     "Tensor? cache_seqlens, int cache_seqlen, Tensor? k, Tensor? v, bool causal, float? scale, "
     "int window_left, int window_right, float? softcap, Tensor? alibi_slopes, int? num_splits, "
     "bool return_lse) -> (Tensor, Tensor?)",
     boxed<run_uniform_step>},
    {"write_kv_cache", write_arguments("Tensor(a!) k_cache, Tensor(b!) v_cache") + " -> ()",
     boxed<run_write<Caches::kBoth>>},
    // For compiled graphs: Inductor copies, and can garble, two views that one operator writes.
    {"write_k_cache", write_arguments("Tensor(a!) k_cache, Tensor v_cache") + " -> ()",
     boxed<run_write<Caches::kKeys>>},
    {"write_v_cache", write_arguments("Tensor k_cache, Tensor(a!) v_cache") + " -> ()",
     boxed<run_write<Caches::kValues>>},
    {"explain_write_kv_cache",
     write_arguments("Tensor k_cache, Tensor v_cache") + " -> " + kExplanationSchema,
     boxed<describe<take_write>>},
};

}  // namespace
}  // namespace softfuse::binding
