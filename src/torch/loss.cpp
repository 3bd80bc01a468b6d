#include <utility>

#include "call.h"

namespace softfuse::binding {
namespace {

const std::string kArguments =
    "(Tensor hidden, Tensor weight, Tensor targets, Tensor? bias, Tensor? class_weight, "
    "Tensor? divisor_tensor, int ignore_index, int reduction, int shift, float? softcap, "
    "float logit_scale, float label_smoothing, float z_loss, float? divisor, float? filter_eps, "
    "int? max_scratch_bytes, int? backend, bool return_stats, bool wants_hidden, "
    "bool wants_weight, bool wants_bias";
const std::string kUpstream =
    ", Tensor saved, Tensor? grad_loss, Tensor? grad_log_prob, Tensor? grad_lse, "
    "Tensor? grad_entropy";
// Where the forward pass leaves logits. The second is empty unless it is borrowed.
const std::string kLent = ", Tensor(a!) workspace, Tensor(b!) grad_weight";

// Results that are not wanted are empty, and so is a borrowed gradient.
const std::string kResults =
    ") -> (Tensor loss, Tensor log_prob, Tensor lse, Tensor entropy, Tensor argmax, "
    "Tensor largest_logit, Tensor lse_residual, Tensor saved)";
const std::string kGradients = ") -> (Tensor, Tensor, Tensor)";

template <bool kKeeps>
LossInputs take_inputs(Call& call) {
  LossInputs inputs{call.take_tensor("hidden"), call.take_tensor("weight"),
                    call.take_tensor("targets"), call.take_optional_tensor("bias")};
  inputs.class_weight = call.take_optional_tensor("class_weight");
  inputs.divisor_tensor = call.take_optional_tensor("divisor");
  inputs.ignore_index = call.take<int64_t>();
  inputs.reduction = static_cast<Reduction>(call.take<int64_t>());
  inputs.shift = call.take<int64_t>();
  inputs.softcap = call.take<std::optional<double>>();
  inputs.logit_scale = call.take<double>();
  inputs.label_smoothing = call.take<double>();
  inputs.z_loss = call.take<double>();
  inputs.divisor = call.take<std::optional<double>>();
  inputs.filter_eps = call.take<std::optional<double>>();
  inputs.max_scratch_bytes = call.take<std::optional<int64_t>>();
  inputs.backend = call.take_choice<Backend>();
  inputs.return_stats = call.take<bool>();
  inputs.gradients = {call.take<bool>(), call.take<bool>(), call.take<bool>()};
  inputs.may_keep_logits = kKeeps;
  return inputs;
}

// The last arguments of a call, and what follows from them.
template <bool kKeeps>
class Scratch {
 public:
  Scratch(Call& call, const LossInputs& inputs) : call_(call), device_(inputs.hidden.device) {
    if (kKeeps) {
      workspace_ = call.take_tensor("workspace");
      grad_weight_ = call.take_tensor("grad_weight");
    }
    call.check_arguments();
    needs = memory_for(inputs);
    if (kKeeps && (workspace_.dtype != DType::kUInt8 || workspace_.strides != Dims{1} ||
                   workspace_.device != device_)) {
      throw std::invalid_argument("softfuse: workspace must be a row of bytes beside hidden");
    }
  }

  std::optional<Tensor> borrowed() const {
    return needs.borrows_grad_weight ? std::optional(grad_weight_) : std::nullopt;
  }

  std::optional<Tensor> add_result(bool is_wanted, const Dims& shape, DType dtype) const {
    const Tensor result = call_.add_result(is_wanted ? shape : Dims{0}, dtype, device_);
    return is_wanted ? std::optional(result) : std::nullopt;
  }

  template <class Work>
  void run(size_t workspace_bytes, Work work) const {
    call_.run(device_, kKeeps ? 0 : workspace_bytes, [&](Context context) {
      if (kKeeps) {
        context.workspace = workspace_.data;
        context.workspace_bytes = workspace_.shape[0];
      }
      work(context);
    });
  }

  LossMemory needs;

 private:
  Call& call_;
  Device device_;
  Tensor workspace_;
  Tensor grad_weight_;
};

template <bool kKeeps>
void forward(Call& call) {
  const LossInputs inputs = take_inputs<kKeeps>(call);
  const Scratch<kKeeps> scratch(call, inputs);
  const Dims tokens = token_shape(inputs);
  const Device device = inputs.hidden.device;
  const auto stat = [&](DType dtype) {
    return call.add_result(inputs.return_stats ? tokens : Dims{0}, dtype, device);
  };
  const Tensor loss = call.add_result(inputs.reduction == Reduction::kNone ? tokens : Dims{},
                                      DType::kFloat32, device);
  const LossStats stats{stat(DType::kFloat32), stat(DType::kFloat32), stat(DType::kFloat32),
                        stat(DType::kInt64),   stat(DType::kFloat32), stat(DType::kFloat32)};
  const LossOutputs outputs{
      loss,
      call.add_result({static_cast<int64_t>(scratch.needs.saved_bytes)}, DType::kUInt8, device),
      inputs.return_stats ? std::optional(stats) : std::nullopt, scratch.borrowed()};
  scratch.run(scratch.needs.forward_workspace_bytes,
              [&](const Context& context) { linear_cross_entropy(inputs, outputs, context); });
}

template <bool kKeeps>
void backward(Call& call) {
  const LossInputs inputs = take_inputs<kKeeps>(call);
  const LossUpstream upstream{call.take_tensor("saved"), call.take_optional_tensor("grad_loss"),
                              call.take_optional_tensor("grad_log_prob"),
                              call.take_optional_tensor("grad_lse"),
                              call.take_optional_tensor("grad_entropy")};
  const Scratch<kKeeps> scratch(call, inputs);
  const auto like = [&](bool is_wanted, const Tensor& input) {
    return scratch.add_result(is_wanted, input.shape, input.dtype);
  };
  LossGradients gradients{like(inputs.gradients.hidden, inputs.hidden),
                          like(inputs.gradients.weight && !scratch.borrowed(), inputs.weight),
                          like(inputs.gradients.bias, inputs.bias.value_or(inputs.weight))};
  if (scratch.borrowed()) gradients.weight = scratch.borrowed();
  scratch.run(scratch.needs.backward_workspace_bytes, [&](const Context& context) {
    linear_cross_entropy_backward(inputs, upstream, gradients, context);
  });
}

void size_loans(Call& call) {
  const LossInputs inputs = take_inputs<true>(call);
  call.check_arguments();
  const LossMemory needs = memory_for(inputs);
  call.give(static_cast<int64_t>(needs.keeps_logits ? needs.forward_workspace_bytes : 0));
  call.give(needs.borrows_grad_weight);
}

const std::string kName = "linear_cross_entropy";

const Operator kOperators[] = {
    // These two write to no argument, so a compiler can trace them. They keep no logits.
    {kName, kArguments + kResults, boxed<forward<false>>},
    {kName + "_backward", kArguments + kUpstream + kGradients, boxed<backward<false>>},
    {"explain_" + kName, kArguments + ") -> " + kExplanationSchema,
     boxed<describe<take_inputs<false>>>},

    // The workspace is 0 if no logits would be kept.
    {kName + "_loans", kArguments + ") -> (int workspace_bytes, bool borrows_grad_weight)",
     boxed<size_loans>},
    {kName + "_keeping", kArguments + kLent + kResults, boxed<forward<true>>},
    {kName + "_keeping_backward", kArguments + kUpstream + kLent + kGradients,
     boxed<backward<true>>},
    {"explain_" + kName + "_loans", kArguments + ") -> " + kExplanationSchema,
     boxed<describe<take_inputs<true>>>},
};

}  // namespace
}  // namespace softfuse::binding
