// The checks of linear_kl_divergence.
#include "ops/vocab/checks/common.h"

namespace softfuse::vocab {
namespace {

HeadArguments check_teacher(const DivergenceInputs& inputs) {
  const HeadArguments teacher{inputs.teacher_hidden,      inputs.teacher_weight,
                              inputs.teacher_bias,        inputs.teacher_softcap,
                              inputs.teacher_logit_scale, true};
  teacher.check_operands();
  Dims shape = inputs.hidden.shape;
  shape[-1] = teacher.hidden.shape[-1];
  Argument("teacher_hidden", teacher.hidden)
      .is_beside({"hidden", inputs.hidden})
      .has_shape(shape, "hidden's [...] and its own D");
  require(teacher.weight.shape[0] == inputs.weight.shape[0], "teacher_weight has a vocabulary of ",
          teacher.weight.shape[0], "; it must be weight's, ", inputs.weight.shape[0]);
  return teacher;
}

PassTensors tensors_beside(const DivergenceInputs& inputs, const LossMemory& needs,
                           Memory& memory) {
  return {{{"hidden", inputs.hidden},
           {"weight", inputs.weight},
           {"bias", inputs.bias},
           {"teacher_hidden", inputs.teacher_hidden},
           {"teacher_weight", inputs.teacher_weight},
           {"teacher_bias", inputs.teacher_bias},
           {"keep", inputs.keep},
           {"divisor", inputs.divisor_tensor}},
          token_shape(inputs),
          needs,
          memory};
}

}  // namespace

Problem check_inputs(const DivergenceInputs& inputs) {
  head_of(inputs).check_operands();
  const HeadArguments teacher = check_teacher(inputs);
  require(0 <= inputs.beta && inputs.beta <= 1, "beta is ", inputs.beta,
          "; it must be from 0 to 1");
  require(0 < inputs.temperature && inputs.temperature <= FLT_MAX, "temperature is ",
          inputs.temperature, "; it must be positive and finite");

  const Dims tokens = token_shape(inputs);
  Problem problem = open_problem(head_of(inputs), tokens, inputs.temperature);
  problem.objective = Objective::kDivergence;
  problem.teacher = teacher.check(tokens, inputs.temperature);
  problem.divergence = DivergenceRule(inputs.beta);
  if (inputs.keep) {
    Argument("keep", *inputs.keep)
        .has_type({DType::kBool})
        .is_beside({"hidden", inputs.hidden})
        .has_shape(tokens, "hidden's [...]");
    problem.targets = rows_of(*inputs.keep, tokens);
  }
  problem.wants_entropy = inputs.return_entropy;
  check_reduction(inputs.reduction, inputs.divisor, inputs.divisor_tensor, inputs.hidden, problem);
  check_method(inputs.max_scratch_bytes, inputs.gradients, inputs.may_keep_logits, problem);
  problem.may_start_gradients = inputs.may_start_gradients;
  return problem;
}

Results check_outputs(const DivergenceInputs& inputs, const DivergenceOutputs& outputs,
                      const LossMemory& needs, Memory& memory) {
  PassTensors tensors = tensors_beside(inputs, needs, memory);
  Results results;
  results.loss = tensors.loss(outputs.loss, inputs.reduction);
  check_presence("entropy", outputs.entropy.has_value(), "return_entropy", inputs.return_entropy);
  results.entropy = tensors.result({"entropy", outputs.entropy});
  results.gradients = tensors.lend(outputs.saved, head_of(inputs), inputs.gradients,
                                   {outputs.grad_hidden, outputs.grad_weight});
  return results;
}

BackwardViews check_backward(const DivergenceInputs& inputs, const DivergenceUpstream& upstream,
                             const LossGradients& gradients, const LossMemory& needs,
                             Memory& memory) {
  PassTensors tensors = tensors_beside(inputs, needs, memory);
  tensors.read_saved(upstream.saved);
  require(inputs.return_entropy || !upstream.entropy,
          "grad_entropy is given; it needs return_entropy");
  const Dims tokens = token_shape(inputs);
  BackwardViews views;
  views.upstream.loss = tensors.upstream({"grad_loss", upstream.loss},
                                         inputs.reduction == Reduction::kNone ? tokens : Dims{});
  views.upstream.entropy = tensors.upstream({"grad_entropy", upstream.entropy}, tokens);
  views.gradients = tensors.gradients(head_of(inputs), inputs.gradients, gradients);
  return views;
}

}  // namespace softfuse::vocab
