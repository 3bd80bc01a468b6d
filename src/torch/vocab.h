// The PyTorch operators that each operator on the vocabulary has.
//
// A `Family` derives from the operator's inputs, and has its upstream gradients as `grad`. It has:
//   bind_inputs(arg), bind_upstream(arg)    the arguments that are its own
//   add_outputs(call)                       its results, but for `saved`, which comes last
#pragma once

#include "operator.h"

namespace softfuse::binding {

template <class Family>
class VocabOperators {
 public:
  // Results that are not wanted are empty, and so is a borrowed gradient.
  VocabOperators(const std::string& name, const std::string& results)
      : operators_{
            // These two write to no argument, so a compiler can trace them. They keep no logits.
            define<forward<false>>(name, "(" + results + ", Tensor saved)"),
            define<backward<false>>(name + "_backward", kGradients),

            // The workspace is 0 if no logits would be kept.
            define<size_loans>(
                name + "_loans",
                "(int workspace_bytes, bool borrows_grad_weight, bool starts_gradients)"),
            define<forward<true>>(name + "_keeping", "(" + results + ", Tensor saved)"),
            define<backward<true>>(name + "_keeping_backward", kGradients),
            define_explain<Arguments<Pass::kQuery, true>>(name)} {}

 private:
  static constexpr const char* kGradients = "(Tensor, Tensor, Tensor)";
  static constexpr bool kHasLoss = requires { &Family::may_start_gradients; };
  enum class Pass : uint8_t { kQuery, kForward, kBackward };

  template <Pass kPass, bool kKeeps>
  struct Arguments : Family {
    // Where the forward pass leaves logits. A gradient is empty unless it is lent.
    Tensor workspace, grad_hidden, grad_weight;

    void bind(Binder& arg) {
      this->may_keep_logits = kKeeps;
      if constexpr (kHasLoss) this->may_start_gradients = kKeeps;
      this->bind_inputs(arg);
      arg("max_scratch_bytes", this->max_scratch_bytes);
      arg("backend", this->backend);
      arg("wants_hidden", this->gradients.hidden);
      arg("wants_weight", this->gradients.weight);
      arg("wants_bias", this->gradients.bias);
      if (kPass == Pass::kBackward) {
        arg("saved", this->grad.saved);
        this->bind_upstream(arg);
      }
      if (kPass != Pass::kQuery && kKeeps) {
        arg.output("workspace", workspace);
        arg.output("grad_hidden", grad_hidden);
        arg.output("grad_weight", grad_weight);
      }
    }

    Context context(Call& call, size_t workspace_bytes) const {
      const Device device = this->hidden.device;
      if (!kKeeps) return call.context(device, workspace_bytes);
      if (workspace.dtype != DType::kUInt8 || workspace.strides != Dims{1} ||
          workspace.device != device) {
        throw std::invalid_argument("softfuse: workspace must be a row of bytes beside hidden");
      }
      Context lent = call.context(device);
      lent.workspace = workspace.data;
      lent.workspace_bytes = workspace.shape[0];
      return lent;
    }
  };

  static std::optional<Tensor> if_lent(const Tensor& gradient, bool is_borrowed) {
    return is_borrowed && gradient.shape != Dims{0} ? std::optional(gradient) : std::nullopt;
  }

  template <bool kKeeps>
  static void forward(Call& call, const Arguments<Pass::kForward, kKeeps>& inputs) {
    run(inputs, [&](const LossMemory& needs, Context& context) {
      auto outputs = inputs.add_outputs(call);
      outputs.saved = call.add_result({static_cast<int64_t>(needs.saved_bytes)}, DType::kUInt8,
                                      inputs.hidden.device);
      outputs.grad_weight = if_lent(inputs.grad_weight, needs.borrows_grad_weight);
      if constexpr (kHasLoss)
        outputs.grad_hidden = if_lent(inputs.grad_hidden, needs.starts_gradients);
      context = inputs.context(call, needs.forward_workspace_bytes);
      return outputs;
    });
  }

  template <bool kKeeps>
  static void backward(Call& call, const Arguments<Pass::kBackward, kKeeps>& inputs) {
    const auto like = [&](bool is_wanted, const Tensor& input) {
      const Tensor result =
          call.add_result(is_wanted ? input.shape : Dims{0}, input.dtype, inputs.hidden.device);
      return is_wanted ? std::optional(result) : std::nullopt;
    };
    run(inputs, inputs.grad, [&](const LossMemory& needs, Context& context) {
      LossGradients gradients{
          like(inputs.gradients.hidden && !needs.starts_gradients, inputs.hidden),
          like(inputs.gradients.weight && !needs.borrows_grad_weight, inputs.weight),
          like(inputs.gradients.bias, inputs.bias.value_or(inputs.weight))};
      if (needs.starts_gradients) gradients.hidden = if_lent(inputs.grad_hidden, true);
      if (needs.borrows_grad_weight) gradients.weight = inputs.grad_weight;
      context = inputs.context(call, needs.backward_workspace_bytes);
      return gradients;
    });
  }

  static void size_loans(Call& call, const Arguments<Pass::kQuery, true>& inputs) {
    const LossMemory needs = memory_for(inputs);
    call.give(static_cast<int64_t>(needs.keeps_logits ? needs.forward_workspace_bytes : 0));
    call.give(needs.borrows_grad_weight);
    call.give(needs.starts_gradients);
  }

  Registration operators_[6];
};

}  // namespace softfuse::binding
