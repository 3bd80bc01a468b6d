// The entry points of the backward pass: check, choose a back end, and hand over.
#include "attention/backward/pass.h"
#include "attention/checks.h"
#include "attention/index_check.h"
#include "core/backend.h"
#include "core/errors.h"
#include "core/outputs.h"

namespace softfuse {
namespace {

void check_bias_gradient(const AttentionInputs& inputs, backward::Job& job) {
  require(inputs.bias && inputs.bias->dtype != DType::kBool,
          "the bias's gradient is wanted, but no float bias is given");
  const Dims& shape = inputs.bias->shape;
  job.wants_bias = true;
  for (int axis = 1; axis <= 4; ++axis) {
    job.bias_shape[4 - axis] = axis <= shape.rank() ? static_cast<int>(shape[-axis]) : 1;
  }
  const double rows = 1.0 * job.bias_shape[0] * job.bias_shape[1] * job.bias_shape[2];
  job.rows_per_bias =
      1.0 * job.problem.batch.query_count() * job.problem.heads / greater(rows, 1.0);
  if (job.is_deterministic && job.rows_per_bias > 1)
    job.bias_terms = backward::BiasTerms::kAddedAsIntegers;
}

backward::Job check_inputs(const AttentionBackwardInputs& inputs) {
  backward::Job job;
  job.problem = check_attention(inputs.forward);
  const Argument q("q", inputs.forward.q);
  const Argument out("out", inputs.out);
  const Argument grad_out("grad_out", inputs.grad_out);
  check_out(out.has_type_of(q), q, job.problem.dim_v);
  check_out(grad_out.has_type_of(q), q, job.problem.dim_v);
  job.results = {out.view<4>(), check_lse(Argument("lse", inputs.lse), out)};
  job.upstream.out = grad_out.view<4>();
  if (inputs.grad_lse) job.upstream.lse = check_lse(Argument("grad_lse", *inputs.grad_lse), out);
  job.is_deterministic = inputs.deterministic;
  if (inputs.wants_bias_gradient) check_bias_gradient(inputs.forward, job);
  return job;
}

backward::Gradients check_gradients(const AttentionBackwardInputs& inputs,
                                    const AttentionGradients& gradients) {
  const AttentionInputs& forward = inputs.forward;
  require(gradients.bias.has_value() == inputs.wants_bias_gradient,
          "the bias's gradient must be given exactly if it is wanted");
  require(!gradients.sinks || forward.sinks, "the sinks' gradient is given, but no sinks are");
  Outputs outputs({{"q", forward.q},
                   {"k", forward.k},
                   {"v", forward.v},
                   {"alibi_slopes", forward.alibi_slopes},
                   {"sinks", forward.sinks},
                   {"bias", forward.bias},
                   {"cu_seqlens_q", forward.cu_seqlens_q},
                   {"cu_seqlens_k", forward.cu_seqlens_k},
                   {"out", inputs.out},
                   {"lse", inputs.lse},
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

template <class Use>
auto with_pass(const AttentionBackwardInputs& inputs, const Context& context, Use use) {
  const backward::Job job = check_inputs(inputs);
  const Device device = inputs.forward.q.device;
  const Hardware hardware = choose_backend(device, inputs.forward.backend);
  std::unique_ptr<backward::BackEnd> back_end;
  if constexpr (kWithCuda) {
    if (hardware.backend == Backend::kSm90) {
      back_end = backward::make_sm90_back_end(job.problem, device, hardware.multiprocessors,
                                              context.stream);
    } else if (hardware.backend == Backend::kSm80) {
      back_end = backward::make_sm80_back_end(job.problem, device, hardware, context.stream);
    }
  }
  if (!back_end) back_end = backward::make_cpu_back_end(cpu::best_isa(), context);
  return use(backward::Pass(job, *back_end), *back_end, job.problem);
}

}  // namespace

void attention_backward(const AttentionBackwardInputs& inputs, const AttentionGradients& gradients,
                        const Context& context) {
  with_pass(inputs, context, [&](const auto& pass, const auto& /*back_end*/, const auto& problem) {
    const backward::Gradients checked = check_gradients(inputs, gradients);
    check_indices(problem, inputs.forward.q.device, context);
    pass.run(checked, context);
  });
}

size_t workspace_bytes(const AttentionBackwardInputs& inputs) {
  return with_pass(inputs, {},
                   [](const auto& pass, const auto&...) { return pass.workspace_bytes(); });
}

Explanation explain(const AttentionBackwardInputs& inputs) {
  return with_pass(inputs, {}, [](const auto& pass, const auto& back_end, const auto& /*problem*/) {
    Explanation explanation = back_end.explain();
    explanation.workspace_bytes = pass.workspace_bytes();
    return explanation;
  });
}

}  // namespace softfuse
