#include "operator.h"

namespace softfuse::binding {
namespace {

enum class Pass : uint8_t { kQuery, kForward, kBackward };

template <Pass kPass, bool kKeeps>
struct Arguments : LossInputs {
  LossUpstream grad;
  // Where the forward pass leaves logits. The second is empty unless it is borrowed.
  Tensor workspace, grad_weight;

  void bind(Binder& arg) {
    may_keep_logits = kKeeps;
    arg("hidden", hidden);
    arg("weight", weight);
    arg("targets", targets);
    arg("bias", bias);
    arg("class_weight", class_weight);
    arg("divisor", divisor_tensor);
    arg("ignore_index", ignore_index);
    arg("reduction", reduction);
    arg("shift", shift);
    arg("softcap", softcap);
    arg("logit_scale", logit_scale);
    arg("label_smoothing", label_smoothing);
    arg("z_loss", z_loss);
    arg("divisor_number", divisor);
    arg("filter_eps", filter_eps);
    arg("max_scratch_bytes", max_scratch_bytes);
    arg("backend", backend);
    arg("return_stats", return_stats);
    arg("wants_hidden", gradients.hidden);
    arg("wants_weight", gradients.weight);
    arg("wants_bias", gradients.bias);
    if (kPass == Pass::kBackward) {
      arg("saved", grad.saved);
      arg("grad_loss", grad.loss);
      arg("grad_log_prob", grad.log_prob);
      arg("grad_lse", grad.lse);
      arg("grad_entropy", grad.entropy);
    }
    if (kPass != Pass::kQuery && kKeeps) {
      arg.output("workspace", workspace);
      arg.output("grad_weight", grad_weight);
    }
  }

  Context context(Call& call, size_t workspace_bytes) const {
    if (!kKeeps) return call.context(hidden.device, workspace_bytes);
    if (workspace.dtype != DType::kUInt8 || workspace.strides != Dims{1} ||
        workspace.device != hidden.device) {
      throw std::invalid_argument("softfuse: workspace must be a row of bytes beside hidden");
    }
    Context lent = call.context(hidden.device);
    lent.workspace = workspace.data;
    lent.workspace_bytes = workspace.shape[0];
    return lent;
  }
};

template <bool kKeeps>
void forward(Call& call, const Arguments<Pass::kForward, kKeeps>& inputs) {
  run(inputs, [&](const LossMemory& needs, Context& context) {
    const Dims tokens = token_shape(inputs);
    const Device device = inputs.hidden.device;
    const auto stat = [&](DType dtype) {
      return call.add_result(inputs.return_stats ? tokens : Dims{0}, dtype, device);
    };
    const Tensor loss = call.add_result(inputs.reduction == Reduction::kNone ? tokens : Dims{},
                                        DType::kFloat32, device);
    const LossStats stats{stat(DType::kFloat32), stat(DType::kFloat32), stat(DType::kFloat32),
                          stat(DType::kInt64),   stat(DType::kFloat32), stat(DType::kFloat32)};
    LossOutputs outputs{
        loss, call.add_result({static_cast<int64_t>(needs.saved_bytes)}, DType::kUInt8, device)};
    if (inputs.return_stats) outputs.stats = stats;
    if (needs.borrows_grad_weight) outputs.grad_weight = inputs.grad_weight;
    context = inputs.context(call, needs.forward_workspace_bytes);
    return outputs;
  });
}

template <bool kKeeps>
void backward(Call& call, const Arguments<Pass::kBackward, kKeeps>& inputs) {
  const auto like = [&](bool is_wanted, const Tensor& input) {
    const Tensor result =
        call.add_result(is_wanted ? input.shape : Dims{0}, input.dtype, inputs.hidden.device);
    return is_wanted ? std::optional(result) : std::nullopt;
  };
  run(inputs, inputs.grad, [&](const LossMemory& needs, Context& context) {
    LossGradients gradients{
        like(inputs.gradients.hidden, inputs.hidden),
        like(inputs.gradients.weight && !needs.borrows_grad_weight, inputs.weight),
        like(inputs.gradients.bias, inputs.bias.value_or(inputs.weight))};
    if (needs.borrows_grad_weight) gradients.weight = inputs.grad_weight;
    context = inputs.context(call, needs.backward_workspace_bytes);
    return gradients;
  });
}

void size_loans(Call& call, const Arguments<Pass::kQuery, true>& inputs) {
  const LossMemory needs = memory_for(inputs);
  call.give(static_cast<int64_t>(needs.keeps_logits ? needs.forward_workspace_bytes : 0));
  call.give(needs.borrows_grad_weight);
}

const std::string kName = "linear_cross_entropy";
// Results that are not wanted are empty, and so is a borrowed gradient.
const std::string kResults =
    "(Tensor loss, Tensor log_prob, Tensor lse, Tensor entropy, Tensor argmax, "
    "Tensor largest_logit, Tensor lse_residual, Tensor saved)";
const std::string kGradients = "(Tensor, Tensor, Tensor)";

const Registration kOperators[] = {
    // These two write to no argument, so a compiler can trace them. They keep no logits.
    define<forward<false>>(kName, kResults),
    define<backward<false>>(kName + "_backward", kGradients),
    define_explain<Arguments<Pass::kQuery, false>>(kName),

    // The workspace is 0 if no logits would be kept.
    define<size_loans>(kName + "_loans", "(int workspace_bytes, bool borrows_grad_weight)"),
    define<forward<true>>(kName + "_keeping", kResults),
    define<backward<true>>(kName + "_keeping_backward", kGradients),
    define_explain<Arguments<Pass::kQuery, true>>(kName + "_loans"),
};

}  // namespace
}  // namespace softfuse::binding
