// The entry points of the dense and packed forms: check, choose a back end, and hand over.
#include "softfuse/attention.h"

#include "api/dispatch.h"
#include "ops/attention/checks.h"

namespace softfuse {
namespace {

Dispatch check_inputs(const AttentionInputs& inputs) {
  return {check_attention(inputs), inputs.q.device, inputs.backend};
}

AttentionResults check_outputs(const AttentionInputs& inputs, const AttentionOutputs& outputs) {
  const Argument q("q", inputs.q);
  Argument("out", outputs.out).has_type_of(q);
  return check_results(outputs, q, inputs.v.shape[-1], tensors_of(inputs),
                       /*has_lse_residual=*/true);
}

}  // namespace

void attention(const AttentionInputs& inputs, const AttentionOutputs& outputs,
               const Context& context) {
  check_inputs(inputs).run(check_outputs(inputs, outputs), context);
}

size_t workspace_bytes(const AttentionInputs& inputs) {
  return check_inputs(inputs).workspace_bytes();
}

Explanation explain(const AttentionInputs& inputs) { return check_inputs(inputs).explain(); }

}  // namespace softfuse
