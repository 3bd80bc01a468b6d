// The entry points of the loss: check, choose a back end, plan, and hand over.
#include "api/for_binding.h"
#include "api/index_checks.h"
#include "api/registry.h"
#include "ops/vocab/back_end.h"
#include "ops/vocab/checks.h"

namespace softfuse {
namespace {

struct LossCall : Call<vocab::Problem, vocab::BackEnd> {
  explicit LossCall(const LossInputs& inputs)
      : Call(&Architecture::vocab, vocab::check_inputs(inputs), inputs.hidden.device,
             inputs.backend) {}

  size_t workspace_bytes() const {
    return max(needs.forward_workspace_bytes, needs.backward_workspace_bytes);
  }

  vocab::Plan forward =
      vocab::Plan::choose(problem, plan->abilities(problem), vocab::Pass::kForward);
  vocab::Plan backward = problem.wants_gradient() ? forward.for_backward() : forward;
  LossMemory needs{vocab::Saved::bytes_for(problem), forward.workspace_bytes(),
                   problem.wants_gradient() ? backward.workspace_bytes() : 0,
                   forward.keeps_logits(), forward.chunking().borrowed_buffers > 0};
};

}  // namespace

Dims token_shape(const LossInputs& inputs) {
  Dims shape = inputs.targets.shape;
  if (shape.rank() > 0) shape[-1] -= std::clamp<int64_t>(inputs.shift, 0, shape[-1]);
  return shape;
}

void run(const LossInputs& inputs, const Provider<LossOutputs, LossMemory>& provide) {
  LossCall call(inputs);
  vocab::Memory memory;
  const auto results =
      vocab::check_outputs(inputs, provide(call.needs, call.context), call.needs, memory);
  memory.workspace = call.forward.workspace_in(call.context);
  check_indices(call.problem, call.device(), call.context);
  vocab::run_forward(call.forward, memory, *call.plan, results);
}

void run(const LossInputs& inputs, const LossUpstream& upstream,
         const Provider<LossGradients, LossMemory>& provide) {
  LossCall call(inputs);
  vocab::Memory memory;
  const auto checked_upstream = vocab::check_upstream(inputs, upstream, call.needs, memory);
  const auto gradients = vocab::check_gradients(inputs, upstream, provide(call.needs, call.context),
                                                call.needs, memory);
  if (!call.problem.wants_gradient()) return;
  memory.workspace = call.backward.workspace_in(call.context);
  vocab::run_backward(call.backward, memory, *call.plan, checked_upstream, gradients);
}

void linear_cross_entropy(const LossInputs& inputs, const LossOutputs& outputs,
                          const Context& context) {
  run(inputs, given(outputs, context));
}

void linear_cross_entropy_backward(const LossInputs& inputs, const LossUpstream& upstream,
                                   const LossGradients& gradients, const Context& context) {
  run(inputs, upstream, given(gradients, context));
}

LossMemory memory_for(const LossInputs& inputs) { return LossCall(inputs).needs; }

size_t workspace_bytes(const LossInputs& inputs) { return LossCall(inputs).workspace_bytes(); }

Explanation explain(const LossInputs& inputs) {
  const LossCall call(inputs);
  return call.explain(
      {.kernel = call.plan->kernel_name(call.problem), .reason = call.backward.describe()},
      call.needs.saved_bytes + call.workspace_bytes());
}

}  // namespace softfuse
