// The entry points of the operators on the vocabulary: check, choose a back end, plan, and hand
// over.
#include "api/for_binding.h"
#include "api/index_checks.h"
#include "api/registry.h"
#include "ops/vocab/back_end.h"
#include "ops/vocab/checks.h"

namespace softfuse {
namespace {

struct VocabCall : Call<vocab::Problem, vocab::BackEnd> {
  template <class Inputs>
  explicit VocabCall(const Inputs& inputs)
      : Call(&Architecture::vocab, vocab::check_inputs(inputs), inputs.hidden.device,
             inputs.backend) {}

  void run_forward(const auto& inputs, const auto& provide) {
    vocab::Memory memory;
    const auto results = vocab::check_outputs(inputs, provide(needs, context), needs, memory);
    memory.workspace = forward.workspace_in(context);
    check_indices(problem, device(), context);
    vocab::run_forward(forward, memory, *plan, results);
  }

  void run_backward(const auto& inputs, const auto& upstream, const auto& provide) {
    vocab::Memory memory;
    const auto views =
        vocab::check_backward(inputs, upstream, provide(needs, context), needs, memory);
    if (!problem.wants_gradient()) return;
    const vocab::Upstream& of = views.upstream;
    require(
        !needs.starts_gradients || !(of.log_prob || of.lse || of.entropy),
        "a statistic has an upstream gradient, but the forward pass has started the gradients of "
        "the loss alone; turn may_start_gradients off");
    memory.workspace = backward.workspace_in(context);
    vocab::run_backward(backward, memory, *plan, views.upstream, views.gradients);
  }

  size_t workspace_bytes() const {
    return max(needs.forward_workspace_bytes, needs.backward_workspace_bytes);
  }

  Explanation explain() const {
    return Call::explain({.kernel = plan->kernel_name(problem),
                          .reason = backward.describe() + forward.describe_stored()},
                         needs.saved_bytes + workspace_bytes());
  }

  vocab::Plan forward =
      vocab::Plan::choose(problem, plan->abilities(problem), vocab::Pass::kForward);
  vocab::Plan backward = problem.wants_gradient() ? forward.for_backward() : forward;
  LossMemory needs{vocab::Saved::bytes_for(problem),
                   forward.workspace_bytes(),
                   problem.wants_gradient() ? backward.workspace_bytes() : 0,
                   forward.keeps_logits(),
                   forward.borrows_weight_gradient(),
                   forward.early_blocks() > 0};
};

Dims tokens_of(const Tensor& hidden) {
  return Dims(std::span(hidden.shape.begin(), max(hidden.shape.rank() - 1, 0)));
}

}  // namespace

Dims token_shape(const LossInputs& inputs) {
  Dims shape = inputs.targets.shape;
  if (shape.rank() > 0) shape[-1] -= std::clamp<int64_t>(inputs.shift, 0, shape[-1]);
  return shape;
}

void run(const LossInputs& inputs, const Provider<LossOutputs, LossMemory>& provide) {
  VocabCall(inputs).run_forward(inputs, provide);
}

void run(const LossInputs& inputs, const LossUpstream& upstream,
         const Provider<LossGradients, LossMemory>& provide) {
  VocabCall(inputs).run_backward(inputs, upstream, provide);
}

void linear_cross_entropy(const LossInputs& inputs, const LossOutputs& outputs,
                          const Context& context) {
  run(inputs, given(outputs, context));
}

void linear_cross_entropy_backward(const LossInputs& inputs, const LossUpstream& upstream,
                                   const LossGradients& gradients, const Context& context) {
  run(inputs, upstream, given(gradients, context));
}

LossMemory memory_for(const LossInputs& inputs) { return VocabCall(inputs).needs; }
size_t workspace_bytes(const LossInputs& inputs) { return VocabCall(inputs).workspace_bytes(); }
Explanation explain(const LossInputs& inputs) { return VocabCall(inputs).explain(); }

Dims token_shape(const LogProbInputs& inputs) { return tokens_of(inputs.hidden); }

void run(const LogProbInputs& inputs, const Provider<LogProbOutputs, LossMemory>& provide) {
  VocabCall(inputs).run_forward(inputs, provide);
}

void run(const LogProbInputs& inputs, const LogProbUpstream& upstream,
         const Provider<LossGradients, LossMemory>& provide) {
  VocabCall(inputs).run_backward(inputs, upstream, provide);
}

void linear_log_probs(const LogProbInputs& inputs, const LogProbOutputs& outputs,
                      const Context& context) {
  run(inputs, given(outputs, context));
}

void linear_log_probs_backward(const LogProbInputs& inputs, const LogProbUpstream& upstream,
                               const LossGradients& gradients, const Context& context) {
  run(inputs, upstream, given(gradients, context));
}

LossMemory memory_for(const LogProbInputs& inputs) { return VocabCall(inputs).needs; }
size_t workspace_bytes(const LogProbInputs& inputs) { return VocabCall(inputs).workspace_bytes(); }
Explanation explain(const LogProbInputs& inputs) { return VocabCall(inputs).explain(); }

Dims token_shape(const DivergenceInputs& inputs) { return tokens_of(inputs.hidden); }

void run(const DivergenceInputs& inputs, const Provider<DivergenceOutputs, LossMemory>& provide) {
  VocabCall(inputs).run_forward(inputs, provide);
}

void run(const DivergenceInputs& inputs, const DivergenceUpstream& upstream,
         const Provider<LossGradients, LossMemory>& provide) {
  VocabCall(inputs).run_backward(inputs, upstream, provide);
}

void linear_kl_divergence(const DivergenceInputs& inputs, const DivergenceOutputs& outputs,
                          const Context& context) {
  run(inputs, given(outputs, context));
}

void linear_kl_divergence_backward(const DivergenceInputs& inputs,
                                   const DivergenceUpstream& upstream,
                                   const LossGradients& gradients, const Context& context) {
  run(inputs, upstream, given(gradients, context));
}

LossMemory memory_for(const DivergenceInputs& inputs) { return VocabCall(inputs).needs; }
size_t workspace_bytes(const DivergenceInputs& inputs) {
  return VocabCall(inputs).workspace_bytes();
}
Explanation explain(const DivergenceInputs& inputs) { return VocabCall(inputs).explain(); }

}  // namespace softfuse
