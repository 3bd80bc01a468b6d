#include "operator.h"

namespace softfuse::binding {
namespace {

struct Forward : MergeInputs {
  void bind(Binder& arg) {
    arg("out_a", out_a);
    arg("lse_a", lse_a);
    arg("out_b", out_b);
    arg("lse_b", lse_b);
  }
};

void run(Call& call, const Forward& inputs) {
  const size_t scratch_bytes = workspace_bytes(inputs);
  const AttentionOutputs outputs{add_like(call, inputs.out_a),
                                 add_lse_if(true, call, inputs.out_a)};
  call.run(inputs.out_a.device, scratch_bytes,
           [&](const Context& context) { merge_attention(inputs, outputs, context); });
}

struct Backward : Forward {
  AttentionOutputs grad;

  void bind(Binder& arg) {
    Forward::bind(arg);
    arg("grad_out", grad.out);
    arg("grad_lse", grad.lse.emplace());
  }
};

void run_backward(Call& call, const Backward& inputs) {
  // It checks the inputs, whose types the gradients take.
  const size_t scratch_bytes = workspace_bytes(inputs);
  const MergeInputs gradients{add_like(call, inputs.out_a), add_like(call, inputs.lse_a),
                              add_like(call, inputs.out_b), add_like(call, inputs.lse_b)};
  call.run(inputs.out_a.device, scratch_bytes, [&](const Context& context) {
    merge_attention_backward(inputs, inputs.grad, gradients, context);
  });
}

const Registration kOperators[] = {
    define<run>("merge_attention", "(Tensor, Tensor)"),
    define<run_backward>("merge_attention_backward", "(Tensor, Tensor, Tensor, Tensor)"),
    define_explain<Forward>("merge_attention"),
};

}  // namespace
}  // namespace softfuse::binding
