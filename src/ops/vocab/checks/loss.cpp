// The checks of linear_cross_entropy.
#include "ops/vocab/checks/common.h"

namespace softfuse::vocab {
namespace {

void check_terms(const LossInputs& inputs, Problem& problem) {
  require(0 <= inputs.label_smoothing && inputs.label_smoothing <= 1, "label_smoothing is ",
          inputs.label_smoothing, "; it must be from 0 to 1");
  require(0 <= inputs.z_loss && inputs.z_loss <= FLT_MAX, "z_loss is ", inputs.z_loss,
          "; it must be finite and not negative");
  const double eps = inputs.filter_eps.value_or(0);
  require(0 <= eps && eps <= 0.5, "filter_eps is ", eps, "; it must be from 0 to 0.5, or left out");
  problem.smoothing = inputs.label_smoothing;
  problem.z_loss = inputs.z_loss;
  problem.ignore_index = inputs.ignore_index;
  problem.filter_eps = eps == 0 ? 0 : max(static_cast<float>(eps), FLT_MIN);
  problem.wants_entropy = problem.wants_argmax = inputs.return_stats;
}

PassTensors tensors_beside(const LossInputs& inputs, const LossMemory& needs, Memory& memory) {
  return {{{"hidden", inputs.hidden},
           {"weight", inputs.weight},
           {"targets", inputs.targets},
           {"bias", inputs.bias},
           {"class_weight", inputs.class_weight},
           {"divisor", inputs.divisor_tensor}},
          token_shape(inputs),
          needs,
          memory};
}

}  // namespace

Problem check_inputs(const LossInputs& inputs) {
  head_of(inputs).check_operands();
  const Argument targets("targets", inputs.targets);
  targets.has_type(kIndexTypes)
      .is_beside({"hidden", inputs.hidden})
      .has_shape(leading(inputs.hidden.shape), "hidden's [...]");
  require(inputs.shift >= 0, "shift is ", inputs.shift, "; it must not be negative");
  require(inputs.shift == 0 || targets.rank() > 0, "shift is ", inputs.shift,
          ", but targets has no axis to shift along");

  const Dims tokens = token_shape(inputs);
  Problem problem = open_problem(head_of(inputs), tokens);
  problem.targets = rows_of(inputs.targets, tokens, inputs.shift);
  problem.class_weight =
      check_per_id("class_weight", inputs.class_weight, {"weight", inputs.weight}, kFloatTypes);
  check_terms(inputs, problem);
  check_reduction(inputs.reduction, inputs.divisor, inputs.divisor_tensor, inputs.hidden, problem);
  check_method(inputs.max_scratch_bytes, inputs.gradients, inputs.may_keep_logits, problem);
  problem.may_start_gradients = inputs.may_start_gradients;
  return problem;
}

Results check_outputs(const LossInputs& inputs, const LossOutputs& outputs, const LossMemory& needs,
                      Memory& memory) {
  PassTensors tensors = tensors_beside(inputs, needs, memory);
  Results results;
  results.loss = tensors.loss(outputs.loss, inputs.reduction);
  check_presence("stats", outputs.stats.has_value(), "return_stats", inputs.return_stats);
  if (const auto& stats = outputs.stats) {
    results.log_prob = tensors.result({"log_prob", stats->log_prob});
    results.lse = tensors.result({"lse", stats->lse});
    results.entropy = tensors.result({"entropy", stats->entropy});
    results.argmax = tensors.result({"argmax", stats->argmax}, DType::kInt64);
    results.largest_logit = tensors.result({"largest_logit", stats->largest_logit});
    results.lse_residual = tensors.result({"lse_residual", stats->lse_residual});
  }
  results.gradients = tensors.lend(outputs.saved, head_of(inputs), inputs.gradients,
                                   {outputs.grad_hidden, outputs.grad_weight});
  return results;
}

BackwardViews check_backward(const LossInputs& inputs, const LossUpstream& upstream,
                             const LossGradients& gradients, const LossMemory& needs,
                             Memory& memory) {
  PassTensors tensors = tensors_beside(inputs, needs, memory);
  tensors.read_saved(upstream.saved);
  require(inputs.return_stats || !upstream.entropy, "grad_entropy is given; it needs return_stats");
  const Dims tokens = token_shape(inputs);
  BackwardViews views;
  views.upstream.loss = tensors.upstream({"grad_loss", upstream.loss},
                                         inputs.reduction == Reduction::kNone ? tokens : Dims{});
  views.upstream.log_prob = tensors.upstream({"grad_log_prob", upstream.log_prob}, tokens);
  views.upstream.lse = tensors.upstream({"grad_lse", upstream.lse}, tokens);
  views.upstream.entropy = tensors.upstream({"grad_entropy", upstream.entropy}, tokens);
  views.gradients = tensors.gradients(head_of(inputs), inputs.gradients, gradients);
  if (inputs.gradients.hidden && inputs.shift > 0) {
    Dims rest = inputs.targets.shape;
    rest[-1] -= tokens[-1];
    views.gradients.shifted_off = rows_of(*gradients.hidden, rest, tokens[-1]);
    views.gradients.shifted_off_count = static_cast<int>(count_of(rest));
  }
  return views;
}

}  // namespace softfuse::vocab
