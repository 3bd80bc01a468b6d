// The entry points of the backward pass: check, choose a back end, and hand over.
#include "api/forward_call.h"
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
  require(!is_float8(q->dtype), "q is ", q->dtype, ", which has no gradient");
  require(inputs.forward.precision != Precision::kFp8, "precision is fp8, which has no gradient");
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

class BackwardCall : BooleanBias, Call<AttentionProblem, backward::BackEnd> {
 public:
  BackwardCall(const AttentionBackwardInputs& inputs, const backward::CommonParams& params)
      : BooleanBias(inputs.forward),
        Call(&Architecture::attention_backward, joined_to(params.problem), inputs.forward.q.device,
             inputs.forward.backend),
        inputs_(inputs),
        pass_(params, problem, *plan) {
    reserve(pass_.memory);
    if (!inputs.lse_residual) plan_forward(params.problem);
  }

  size_t workspace_bytes() const { return pass_.memory.bytes(); }

  Explanation explain() const {
    Explanation own = plan->explain();
    if (forward_) own.reason += " Without lse_residual, the forward pass runs again first.";
    return Call::explain(own, workspace_bytes());
  }

  void run(const Provider<AttentionGradients>& provide) {
    const backward::Gradients gradients =
        check_gradients(inputs_, provide(workspace_bytes(), context));
    check_indices(problem, device(), context);
    pass_.memory.place(context);
    const cuda::SmLimit limit(problem.max_sms);
    pack(*this, context, pass_.params.problem.mask);
    if (forward_) {
      forward_->context = context;
      forward_->context.workspace = forward_workspace_;
      forward_->run(repeated_);
      pass_.params.results.lse_residual = repeated_.lse_residual;
    }
    pass_.run(gradients);
  }

 private:
  // For a caller who has kept no lse residual. Without one, large scores would get wrong gradients.
  void plan_forward(const AttentionProblem& checked) {
    const int64_t element_bytes = size_of(problem.q.dtype);
    const int64_t row_bytes = problem.dim_v * element_bytes;
    const int64_t tokens = problem.batch.queries.tokens;
    // A packed batch has no outer axis, but its lse is indexed by sequence.
    const int64_t outer_rows = problem.batch.is_packed() ? 0 : tokens * problem.heads;
    constexpr int64_t kFloat = sizeof(float);
    repeated_.out = {nullptr,
                     {outer_rows * row_bytes, problem.heads * row_bytes, row_bytes, element_bytes},
                     problem.q.dtype};
    repeated_.lse =
        repeated_.lse_residual = {nullptr, {outer_rows * kFloat, tokens * kFloat, kFloat}};

    const size_t rows = int64_t{problem.batch.query_count()} * problem.heads;
    pass_.memory.reserve(repeated_.out.data, rows * row_bytes);
    pass_.memory.reserve(repeated_.lse.data, rows * kFloat);
    pass_.memory.reserve(repeated_.lse_residual.data, rows * kFloat);
    pass_.memory.reserve(forward_workspace_,
                         forward_.emplace(checked, inputs_.forward).workspace_bytes());
  }

  const AttentionBackwardInputs& inputs_;
  backward::Pass pass_;
  std::optional<ForwardCall> forward_;
  AttentionResults repeated_;
  std::byte* forward_workspace_ = nullptr;
};

}  // namespace

void run(const AttentionBackwardInputs& inputs, const Provider<AttentionGradients>& provide) {
  BackwardCall(inputs, check_inputs(inputs)).run(provide);
}

void attention_backward(const AttentionBackwardInputs& inputs, const AttentionGradients& gradients,
                        const Context& context) {
  run(inputs, given(gradients, context));
}

size_t workspace_bytes(const AttentionBackwardInputs& inputs) {
  return BackwardCall(inputs, check_inputs(inputs)).workspace_bytes();
}

Explanation explain(const AttentionBackwardInputs& inputs) {
  return BackwardCall(inputs, check_inputs(inputs)).explain();
}

}  // namespace softfuse
