// The entry points of the loss: check, choose a back end, plan, and hand over.
#include "softfuse/loss.h"

#include <algorithm>
#include <utility>

#include "api/index_checks.h"
#include "api/registry.h"
#include "ops/vocab/back_end.h"
#include "ops/vocab/backward.h"
#include "ops/vocab/checks.h"
#include "ops/vocab/forward.h"

namespace softfuse {
namespace {

using vocab::Pass;
using vocab::Plan;

class Call {
 public:
  explicit Call(const LossInputs& inputs, Context context = {}, std::string* passed_over = nullptr)
      : inputs_(inputs),
        context_(std::move(context)),
        problem_(vocab::check_inputs(inputs)),
        target_(inputs.hidden.device, inputs.backend),
        back_end_(target_.plan(&Architecture::vocab, problem_, context_, passed_over)),
        forward_(Plan::choose(problem_, back_end_->abilities(problem_), Pass::kForward)),
        backward_(problem_.wants_gradient() ? forward_.for_backward() : forward_) {}
  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;

  LossMemory needs() const {
    return {vocab::Saved::bytes_for(problem_), forward_.workspace_bytes(),
            problem_.wants_gradient() ? backward_.workspace_bytes() : 0, forward_.keeps_logits(),
            forward_.chunking().borrowed_buffers > 0};
  }

  size_t workspace_bytes() const {
    return std::max(forward_.workspace_bytes(), backward_.workspace_bytes());
  }

  Explanation explain() const {
    return {target_.backend(), back_end_->kernel_name(problem_),
            needs().saved_bytes + workspace_bytes(), backward_.describe()};
  }

  void forward(const LossOutputs& outputs) const {
    vocab::Memory memory;
    const vocab::Results results = vocab::check_outputs(inputs_, outputs, needs(), memory);
    memory.workspace = forward_.workspace_in(context_);
    check_indices(problem_, inputs_.hidden.device, context_);
    vocab::run_forward(forward_, memory, *back_end_, results);
  }

  void backward(const LossUpstream& upstream, const LossGradients& gradients) const {
    vocab::Memory memory;
    const auto checked_upstream = vocab::check_upstream(inputs_, upstream, needs(), memory);
    const auto checked = vocab::check_gradients(inputs_, upstream, gradients, needs(), memory);
    if (!problem_.wants_gradient()) return;
    memory.workspace = backward_.workspace_in(context_);
    vocab::run_backward(backward_, memory, *back_end_, checked_upstream, checked);
  }

 private:
  const LossInputs& inputs_;
  Context context_;
  vocab::Problem problem_;
  Target target_;
  std::unique_ptr<vocab::BackEnd> back_end_;
  Plan forward_;
  Plan backward_;
};

}  // namespace

Dims token_shape(const LossInputs& inputs) {
  Dims shape = inputs.targets.shape;
  if (shape.rank() > 0) shape[-1] -= std::clamp<int64_t>(inputs.shift, 0, shape[-1]);
  return shape;
}

void linear_cross_entropy(const LossInputs& inputs, const LossOutputs& outputs,
                          const Context& context) {
  Call(inputs, context).forward(outputs);
}

void linear_cross_entropy_backward(const LossInputs& inputs, const LossUpstream& upstream,
                                   const LossGradients& gradients, const Context& context) {
  Call(inputs, context).backward(upstream, gradients);
}

LossMemory memory_for(const LossInputs& inputs) { return Call(inputs).needs(); }

size_t workspace_bytes(const LossInputs& inputs) { return Call(inputs).workspace_bytes(); }

Explanation explain(const LossInputs& inputs) {
  std::string passed_over;
  Explanation explanation = Call(inputs, {}, &passed_over).explain();
  explanation.reason += passed_over;
  return explanation;
}

}  // namespace softfuse
