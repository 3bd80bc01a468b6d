// The checks of linear_log_probs.
#include "ops/vocab/checks/common.h"

namespace softfuse::vocab {
namespace {

constexpr int64_t kMaxIds = 4096;

PassTensors tensors_beside(const LogProbInputs& inputs, const LossMemory& needs, Memory& memory) {
  return {{{"hidden", inputs.hidden},
           {"weight", inputs.weight},
           {"ids", inputs.ids},
           {"bias", inputs.bias}},
          token_shape(inputs),
          needs,
          memory};
}

}  // namespace

Problem check_inputs(const LogProbInputs& inputs) {
  head_of(inputs).check_operands();
  const Argument ids("ids", inputs.ids);
  ids.has_type(kIndexTypes)
      .is_beside({"hidden", inputs.hidden})
      .has_rank(inputs.hidden.shape.rank(), "hidden's [...] and K");
  Dims shape = inputs.hidden.shape;
  shape[-1] = ids->shape[-1];
  ids.has_shape(shape, "hidden's [...] and K");
  require(shape[-1] <= kMaxIds, "ids has shape ", shape, "; the limit is ", kMaxIds,
          " ids for each token");

  const Dims tokens = token_shape(inputs);
  Problem problem = open_problem(head_of(inputs), tokens);
  problem.objective = Objective::kLogProbs;
  problem.ids = rows_of(inputs.ids, tokens);
  problem.id_count = static_cast<int>(shape[-1]);
  problem.reduction = Reduction::kNone;
  problem.wants_entropy = true;
  problem.wants_argmax = problem.wants_mean_logit = inputs.return_stats;
  check_method(inputs.max_scratch_bytes, inputs.gradients, inputs.may_keep_logits, problem);
  return problem;
}

Results check_outputs(const LogProbInputs& inputs, const LogProbOutputs& outputs,
                      const LossMemory& needs, Memory& memory) {
  PassTensors tensors = tensors_beside(inputs, needs, memory);
  Results results;
  results.log_probs =
      tensors.result({"log_probs", outputs.log_probs}, inputs.ids.shape, "[..., K]");
  results.lse = tensors.result({"lse", outputs.lse});
  results.entropy = tensors.result({"entropy", outputs.entropy});
  results.lse_residual = tensors.result({"lse_residual", outputs.lse_residual});
  check_presence("stats", outputs.stats.has_value(), "return_stats", inputs.return_stats);
  if (const auto& stats = outputs.stats) {
    results.argmax = tensors.result({"argmax", stats->argmax}, DType::kInt64);
    results.largest_logit = tensors.result({"largest", stats->largest});
    results.mean_logit = tensors.result({"mean", stats->mean});
  }
  tensors.lend(outputs.saved, head_of(inputs), inputs.gradients, {.weight = outputs.grad_weight});
  return results;
}

BackwardViews check_backward(const LogProbInputs& inputs, const LogProbUpstream& upstream,
                             const LossGradients& gradients, const LossMemory& needs,
                             Memory& memory) {
  PassTensors tensors = tensors_beside(inputs, needs, memory);
  tensors.read_saved(upstream.saved);
  const Dims& shape = inputs.ids.shape;
  const bool has_several = shape[-1] > 1;
  require(upstream.result || !has_several, "result is missing; several ids for each token need it");
  const Rows of_ids = tensors.upstream({"grad_log_probs", upstream.log_probs}, shape);
  BackwardViews views;
  (has_several ? views.upstream.log_probs : views.upstream.log_prob) = of_ids;
  views.upstream.log_prob_results =
      tensors.upstream({"result", upstream.result}, shape, {DType::kFloat32});
  views.upstream.lse = tensors.upstream({"grad_lse", upstream.lse}, token_shape(inputs));
  views.upstream.entropy =
      tensors.upstream({"grad_entropy", upstream.entropy}, token_shape(inputs));
  views.gradients = tensors.gradients(head_of(inputs), inputs.gradients, gradients);
  return views;
}

}  // namespace softfuse::vocab
