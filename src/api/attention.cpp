// The entry points of the dense and packed forms: check, choose a back end, and hand over.
#include "api/forward_call.h"
#include "ops/attention/checks.h"

namespace softfuse {

void run(const AttentionInputs& inputs, const Provider<AttentionOutputs>& provide) {
  ForwardCall call(check_attention(inputs), inputs);
  const AttentionOutputs outputs = provide(call.workspace_bytes(), call.context);
  const Argument q("q", inputs.q);
  Argument("out", outputs.out).has_type_of(q);
  call.run(
      check_results(outputs, q, inputs.v.shape[-1], tensors_of(inputs), /*has_lse_residual=*/true));
}

void attention(const AttentionInputs& inputs, const AttentionOutputs& outputs,
               const Context& context) {
  run(inputs, given(outputs, context));
}

size_t workspace_bytes(const AttentionInputs& inputs) {
  return ForwardCall(check_attention(inputs), inputs).workspace_bytes();
}

Explanation explain(const AttentionInputs& inputs) {
  return ForwardCall(check_attention(inputs), inputs).explain();
}

}  // namespace softfuse
