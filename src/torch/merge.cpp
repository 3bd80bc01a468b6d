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

void merge(Call& call, const Forward& inputs) {
  const Context context = call.context(inputs.out_a.device, workspace_bytes(inputs));
  merge_attention(inputs, {add_like(call, inputs.out_a), add_lse_if(true, call, inputs.out_a)},
                  context);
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
  const Context context = call.context(inputs.out_a.device, workspace_bytes(inputs));
  const MergeInputs gradients{add_like(call, inputs.out_a), add_like(call, inputs.lse_a),
                              add_like(call, inputs.out_b), add_like(call, inputs.lse_b)};
  merge_attention_backward(inputs, inputs.grad, gradients, context);
}

const Registration kOperators[] = {
    define<merge>("merge_attention", "(Tensor, Tensor)"),
    define<run_backward>("merge_attention_backward", "(Tensor, Tensor, Tensor, Tensor)"),
    define_explain<Forward>("merge_attention"),
};

}  // namespace
}  // namespace softfuse::binding
