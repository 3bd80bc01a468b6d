// The entry points of the backward pass: check, choose a back end, and hand over.
#include <utility>

#include "api/index_checks.h"
#include "api/registry.h"
#include "api/repeated_forward.h"
#include "base/errors.h"
#include "base/outputs.h"
#include "ops/attention/backward/pass.h"
#include "ops/attention/checks.h"

namespace softfuse {
namespace {

void check_bias_gradient(const AttentionInputs& inputs, backward::CommonParams& params) {
  require(inputs.bias && inputs.bias->dtype != DType::kBool,
          "the bias's gradient is wanted, but no float bias is given");
  const Dims& shape = inputs.bias->shape;
  params.wants_bias = true;
  for (int axis = 1; axis <= 4; ++axis) {
    params.bias_shape[4 - axis] = axis <= shape.rank() ? static_cast<int>(shape[-axis]) : 1;
  }
  const double rows = 1.0 * params.bias_shape[0] * params.bias_shape[1] * params.bias_shape[2];
  params.rows_per_bias =
      1.0 * params.problem.batch.query_count() * params.problem.heads / max(rows, 1.0);
  if (params.is_deterministic && params.rows_per_bias > 1)
    params.bias_terms = backward::BiasTerms::kAddedAsIntegers;
}

backward::CommonParams check_inputs(const AttentionBackwardInputs& inputs) {
  backward::CommonParams params;
  params.problem = check_attention(inputs.forward);
  const Argument q("q", inputs.forward.q);
  const Argument out("out", inputs.out);
  const Argument grad_out("grad_out", inputs.grad_out);
  check_out(out.has_type_of(q), q, params.problem.dim_v);
  check_out(grad_out.has_type_of(q), q, params.problem.dim_v);
  params.results = {out.view<4>(), check_lse(Argument("lse", inputs.lse), out)};
  if (inputs.lse_residual) {
    params.results.lse_residual = check_lse(Argument("lse_residual", *inputs.lse_residual), out);
  }
  params.upstream.out = grad_out.view<4>();
  if (inputs.grad_lse) params.upstream.lse = check_lse(Argument("grad_lse", *inputs.grad_lse), out);
  params.is_deterministic = inputs.deterministic;
  if (inputs.wants_bias_gradient) check_bias_gradient(inputs.forward, params);
  return params;
}

backward::Gradients check_gradients(const AttentionBackwardInputs& inputs,
                                    const AttentionGradients& gradients) {
  const AttentionInputs& forward = inputs.forward;
  require(gradients.bias.has_value() == inputs.wants_bias_gradient,
          "the bias's gradient must be given exactly if it is wanted");
  require(!gradients.sinks || forward.sinks, "the sinks' gradient is given, but no sinks are");
  Outputs outputs(tensors_of(forward));
  outputs.read({{"out", inputs.out},
                {"lse", inputs.lse},
                {"lse_residual", inputs.lse_residual},
                {"grad_out", inputs.grad_out},
                {"grad_lse", inputs.grad_lse}});
  backward::Gradients checked{
      .q = outputs.write_gradient("grad_q", gradients.q, forward.q).view<4>(),
      .k = outputs.write_gradient("grad_k", gradients.k, forward.k).view<4>(),
      .v = outputs.write_gradient("grad_v", gradients.v, forward.v).view<4>(),
      .sinks = {},
      .bias = {}};
  if (gradients.sinks)
    checked.sinks =
        outputs.write_gradient("grad_sinks", *gradients.sinks, *forward.sinks).view<1>();
  if (gradients.bias)
    checked.bias = outputs.write_gradient("grad_bias", *gradients.bias, *forward.bias).view<4>();
  return checked;
}

class Call {
 public:
  explicit Call(const AttentionBackwardInputs& inputs, Context context = {},
                std::string* passed_over = nullptr)
      : inputs_(inputs),
        context_(std::move(context)),
        params_(check_inputs(inputs)),
        back_end_(
            Target(inputs.forward.q.device, inputs.forward.backend)
                .plan(&Architecture::attention_backward, params_.problem, context_, passed_over)),
        pass_(params_, *back_end_) {
    if (!inputs.lse_residual)
      repeated_.emplace(inputs.forward, params_.problem, pass_.workspace_bytes());
  }
  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;

  size_t workspace_bytes() const {
    return repeated_ ? repeated_->workspace_bytes() : pass_.workspace_bytes();
  }

  Explanation explain() const {
    Explanation explanation = back_end_->explain();
    explanation.workspace_bytes = workspace_bytes();
    if (repeated_)
      explanation.reason += " Without lse_residual, the forward pass runs again first.";
    return explanation;
  }

  void run(const AttentionGradients& gradients) {
    const backward::Gradients checked = check_gradients(inputs_, gradients);
    check_indices(params_.problem, inputs_.forward.q.device, context_);
    const View<3> lse_residual =
        repeated_ ? repeated_->find_lse_residual(context_) : params_.results.lse_residual;
    pass_.run(lse_residual, checked, context_);
  }

 private:
  const AttentionBackwardInputs& inputs_;
  Context context_;
  backward::CommonParams params_;
  std::unique_ptr<backward::BackEnd> back_end_;
  backward::Pass pass_;
  std::optional<backward::RepeatedForward> repeated_;
};

}  // namespace

void attention_backward(const AttentionBackwardInputs& inputs, const AttentionGradients& gradients,
                        const Context& context) {
  Call(inputs, context).run(gradients);
}

size_t workspace_bytes(const AttentionBackwardInputs& inputs) {
  return Call(inputs).workspace_bytes();
}

Explanation explain(const AttentionBackwardInputs& inputs) {
  std::string passed_over;
  Explanation explanation = Call(inputs, {}, &passed_over).explain();
  explanation.reason += passed_over;
  return explanation;
}

}  // namespace softfuse
