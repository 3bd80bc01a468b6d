#include <array>

#include "call.h"
#include "results.h"

namespace softfuse::binding {
namespace {

// Views cost the host as much as a launch, so the stand-ins pass tensors as they hold them: with
// `heads_first`, or joined. Without v, k holds both; without k too, q holds all three.
const std::string kArguments =
    "(Tensor q, Tensor? k, Tensor? v, bool causal, float? scale, int window_left, "
    "int window_right, float? softcap, Tensor? alibi_slopes, Tensor? sinks, Tensor? bias, "
    "Tensor? cu_seqlens_q, Tensor? cu_seqlens_k, SymInt? max_seqlen_q, SymInt? max_seqlen_k, "
    "int? precision, int? backend, bool? deterministic, bool heads_first";
const std::string kForwardArguments = kArguments + ", bool for_backward, bool return_lse";

std::array<Tensor, 3> take_operands(Call& call) {
  const Tensor q = call.take_tensor("q");
  const std::optional<Tensor> k = call.take_optional_tensor("k");
  const std::optional<Tensor> v = call.take_optional_tensor("v");
  if (v) return {q, k.value_or(Tensor{}), *v};
  if (k) return {q, part_of(*k, 0, 2), part_of(*k, 1, 2)};
  return {part_of(q, 0, 3), part_of(q, 1, 3), part_of(q, 2, 3)};
}

AttentionInputs take_inputs_as_given(Call& call) {
  const auto [q, k, v] = take_operands(call);
  return {.q = q,
          .k = k,
          .v = v,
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

struct Arguments {
  AttentionInputs inputs;
  bool deterministic;
  Axes axes;
};

Arguments take_arguments(Call& call) {
  Arguments arguments{take_inputs_as_given(call), call.take<std::optional<bool>>().value_or(false),
                      static_cast<Axes>(call.take<bool>())};
  AttentionInputs& inputs = arguments.inputs;
  for (Tensor* tensor : {&inputs.q, &inputs.k, &inputs.v}) {
    *tensor = reordered(*tensor, arguments.axes);
  }
  return arguments;
}

AttentionInputs take_inputs(Call& call) { return take_arguments(call).inputs; }

// The backward pass needs the lse and its residual.
template <bool kTakesOut>
void run(Call& call) {
  const Arguments arguments = take_arguments(call);
  const AttentionInputs& inputs = arguments.inputs;
  const bool is_for_backward = call.take<bool>();
  const bool return_lse = call.take<bool>();
  AttentionOutputs outputs;
  if (kTakesOut) outputs.out = reordered(call.take_tensor("out"), arguments.axes);
  call.check_arguments();

  const size_t scratch_bytes = workspace_bytes(inputs);
  const Tensor& q = inputs.q;
  const auto add_like_lse = [&](bool is_wanted) -> std::optional<Tensor> {
    if (is_wanted) return call.add_result(lse_shape(q), DType::kFloat32, q.device);
    call.add_undefined_result();
    return std::nullopt;
  };
  if (kTakesOut) {
    outputs.lse = add_lse_if(return_lse, call, q);
  } else {
    outputs.out = call.add_result_like(q, inputs.v.shape[-1], arguments.axes);
    outputs.lse = add_like_lse(return_lse || is_for_backward);
    outputs.lse_residual = add_like_lse(is_for_backward);
  }
  call.run(inputs.q.device, scratch_bytes,
           [&](const Context& context) { attention(inputs, outputs, context); });
}

// An unwanted gradient is empty. Those of joined operands come apart.
void run_backward(Call& call) {
  const auto [forward, deterministic, axes] = take_arguments(call);
  AttentionBackwardInputs inputs{
      forward, reordered(call.take_tensor("out"), axes), call.take_tensor("lse"), {}};
  inputs.lse_residual = call.take_tensor("lse_residual");
  inputs.grad_out = reordered(call.take_tensor("grad_out"), axes);
  inputs.grad_lse = call.take_optional_tensor("grad_lse");
  inputs.wants_bias_gradient = call.take<bool>();
  inputs.deterministic = deterministic;
  const bool wants_sinks = call.take<bool>();
  call.check_arguments();
  const size_t scratch_bytes = workspace_bytes(inputs);
  const auto add_if = [&](bool is_wanted, const std::optional<Tensor>& input) {
    if (is_wanted && input) return std::optional(add_like(call, *input));
    call.add_result({0}, inputs.forward.q.dtype, inputs.forward.q.device);
    return std::optional<Tensor>();
  };
  const auto add = [&, order = axes](const Tensor& input) {
    return call.add_result_like(input, input.shape[-1], order);
  };
  const AttentionGradients gradients{add(forward.q), add(forward.k), add(forward.v),
                                     add_if(wants_sinks, forward.sinks),
                                     add_if(inputs.wants_bias_gradient, forward.bias)};
  call.run(forward.q.device, scratch_bytes,
           [&](const Context& context) { attention_backward(inputs, gradients, context); });
}

const Operator kOperators[] = {
    {"attention", kForwardArguments + ") -> (Tensor, Tensor, Tensor)", boxed<run<false>>},
    {"attention_into", kForwardArguments + ", Tensor(a!) out) -> Tensor", boxed<run<true>>},
    {"attention_backward",
     kArguments +
         ", Tensor out, Tensor lse, Tensor lse_residual, Tensor grad_out, Tensor? grad_lse, "
         "bool wants_bias, bool wants_sinks) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
     boxed<run_backward>},
    {"explain_attention", kForwardArguments + ") -> " + kExplanationSchema,
     boxed<describe<take_inputs>>},
};

}  // namespace
}  // namespace softfuse::binding
