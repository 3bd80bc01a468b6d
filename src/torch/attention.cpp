#include "call.h"
#include "results.h"

namespace softfuse::binding {
namespace {

const std::string kArguments =
    "(Tensor q, Tensor k, Tensor v, bool causal, float? scale, int window_left, int window_right, "
    "float? softcap, Tensor? alibi_slopes, Tensor? sinks, Tensor? bias, Tensor? cu_seqlens_q, "
    "Tensor? cu_seqlens_k, SymInt? max_seqlen_q, SymInt? max_seqlen_k, int? precision, "
    "int? backend, bool return_lse";

AttentionInputs take_inputs(Call& call) {
  return {.q = call.take_tensor("q"),
          .k = call.take_tensor("k"),
          .v = call.take_tensor("v"),
          .causal = call.take<bool>(),
          .scale = call.take<std::optional<double>>(),
          .window = {call.take<int64_t>(), call.take<int64_t>()},
          .softcap = call.take<std::optional<double>>(),
          .alibi_slopes = call.take_optional_tensor("alibi_slopes"),
          .sinks = call.take_optional_tensor("sinks"),
          .bias = call.take_optional_tensor("bias"),
          .cu_seqlens_q = call.take_optional_tensor("cu_seqlens_q"),
          .cu_seqlens_k = call.take_optional_tensor("cu_seqlens_k"),
          .max_seqlen_q = call.take<std::optional<int64_t>>(),
          .max_seqlen_k = call.take<std::optional<int64_t>>(),
          .precision = call.take_choice<Precision>(),
          .backend = call.take_choice<Backend>()};
}

template <Form kForm>
void run(Call& call) {
  const AttentionInputs inputs = take_inputs(call);
  run_attention<kForm>(call, inputs, inputs.v, attention);
}

const Operator kOperators[] = {
    {"attention", kArguments + ") -> (Tensor, Tensor)", boxed<run<Form::kPlain>>},
    // The same without an autograd rule, which is in Python and costs more than the launch.
    {"attention_no_grad", kArguments + ") -> (Tensor, Tensor?)", boxed<run<Form::kLean>>},
    {"attention_into", kArguments + ", Tensor(a!) out) -> Tensor", boxed<run<Form::kIntoOut>>},
    {"explain_attention", kArguments + ") -> " + kExplanationSchema, boxed<describe<take_inputs>>},
};

}  // namespace
}  // namespace softfuse::binding
