#include "call.h"
#include "results.h"

namespace softfuse::binding {
namespace {

const std::string kArguments = "(Tensor out_a, Tensor lse_a, Tensor out_b, Tensor lse_b";

MergeInputs take_inputs(Call& call) {
  return {call.take_tensor("out_a"), call.take_tensor("lse_a"), call.take_tensor("out_b"),
          call.take_tensor("lse_b")};
}

void run(Call& call) {
  const MergeInputs inputs = take_inputs(call);
  call.check_arguments();
  const size_t scratch_bytes = workspace_bytes(inputs);
  const AttentionOutputs outputs{
      add_like(call, inputs.out_a),
      call.add_result(lse_shape(inputs.out_a), DType::kFloat32, inputs.out_a.device)};
  call.run(inputs.out_a.device, scratch_bytes,
           [&](const Context& context) { merge_attention(inputs, outputs, context); });
}

void run_backward(Call& call) {
  const MergeInputs inputs = take_inputs(call);
  const AttentionOutputs upstream{call.take_tensor("grad_out"), call.take_tensor("grad_lse")};
  call.check_arguments();
  // It checks the inputs, whose types the gradients take.
  const size_t scratch_bytes = workspace_bytes(inputs);
  const MergeInputs gradients{add_like(call, inputs.out_a), add_like(call, inputs.lse_a),
                              add_like(call, inputs.out_b), add_like(call, inputs.lse_b)};
  call.run(inputs.out_a.device, scratch_bytes, [&](const Context& context) {
    merge_attention_backward(inputs, upstream, gradients, context);
  });
}

const Operator kOperators[] = {
    {"merge_attention", kArguments + ") -> (Tensor, Tensor)", boxed<run>},
    {"merge_attention_backward",
     kArguments + ", Tensor grad_out, Tensor grad_lse) -> (Tensor, Tensor, Tensor, Tensor)",
     boxed<run_backward>},
    {"explain_merge_attention", kArguments + ") -> " + kExplanationSchema,
     boxed<describe<take_inputs>>},
};

}  // namespace
}  // namespace softfuse::binding
