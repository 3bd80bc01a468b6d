// The entry points of the dense and packed forms: check, choose a back end, and hand over.
#include "api/fp8_call.h"
#include "ops/attention/checks.h"

namespace softfuse {

void run(const AttentionInputs& inputs, DType out_type, const Provider<AttentionOutputs>& provide) {
  with_forward_call(check_attention(inputs), inputs, out_type, [&](auto& call) {
    const AttentionOutputs outputs = provide(call.workspace_bytes(), call.context);
    const Argument q("q", inputs.q);
    const Argument out("out", outputs.out);
    is_float8(q->dtype) ? out.has_type(kHalfTypes) : out.has_type_of(q);
    call.run(check_results(outputs, q, inputs.v.shape[-1], tensors_of(inputs),
                           /*has_lse_residual=*/true));
  });
}

void attention(const AttentionInputs& inputs, const AttentionOutputs& outputs,
               const Context& context) {
  run(inputs, outputs.out.dtype, given(outputs, context));
}

size_t workspace_bytes(const AttentionInputs& inputs) {
  return workspace_bytes_of(check_attention(inputs), inputs);
}

Explanation explain(const AttentionInputs& inputs) {
  return explanation_of(check_attention(inputs), inputs);
}

}  // namespace softfuse
