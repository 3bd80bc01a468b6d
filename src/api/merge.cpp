#include "softfuse/merge.h"

#include "api/registry.h"
#include "ops/attention/checks.h"
#include "ops/merge/kernels.h"

namespace softfuse {
namespace {

NamedTensors tensors_of(const MergeInputs& inputs) {
  return {{"out_a", inputs.out_a},
          {"lse_a", inputs.lse_a},
          {"out_b", inputs.out_b},
          {"lse_b", inputs.lse_b}};
}

MergeProblem check_inputs(const MergeInputs& inputs) {
  const Argument a("out_a", inputs.out_a);
  const Argument b("out_b", inputs.out_b);
  a.has_type(kOperandTypes);
  if (a.rank() != 3) a.has_rank(4, "[B, Sq, Hq, Dv] or [Tq, Hq, Dv]");
  b.has_type_of(a).is_beside(a).has_shape(a->shape, "that of out_a");
  return {.a = {a.view<4>(), check_lse(Argument("lse_a", inputs.lse_a), a)},
          .b = {b.view<4>(), check_lse(Argument("lse_b", inputs.lse_b), b)},
          .combined = {},
          .sequences = a.rank() == 4 ? a.count(0, "batch size") : 1,
          .tokens = a.count(-3, "token count"),
          .heads = a.count(-2, "head count"),
          .dim = a.count(-1, "head dim", 1, kMaxHeadDim)};
}

}  // namespace

void merge_attention(const MergeInputs& inputs, const AttentionOutputs& outputs,
                     const Context& context) {
  MergeProblem problem = check_inputs(inputs);
  const Argument like("out_a", inputs.out_a);
  Argument("out", outputs.out).has_type_of(like);
  problem.combined = check_results(outputs, like, problem.dim, tensors_of(inputs));

  Target(like->device).run_rows(&problem, context);
}

void merge_attention_backward(const MergeInputs& inputs, const AttentionOutputs& upstream,
                              const MergeInputs& gradients, const Context& context) {
  MergeBackward kernel{check_inputs(inputs), {}, {}};
  const Argument like("out_a", inputs.out_a);
  const Argument grad_out("grad_out", upstream.out);
  kernel.combined.out = check_out(grad_out.has_type_of(like), like, kernel.dim).view<4>();
  if (upstream.lse) kernel.combined.lse = check_lse(Argument("grad_lse", *upstream.lse), like);
  Outputs all(tensors_of(inputs));
  all.read({{"grad_out", upstream.out}, {"grad_lse", upstream.lse}});
  kernel.of_a = {all.write_gradient("grad_out_a", gradients.out_a, inputs.out_a).view<4>(),
                 all.write_gradient("grad_lse_a", gradients.lse_a, inputs.lse_a).view<3>()};
  kernel.of_b = {all.write_gradient("grad_out_b", gradients.out_b, inputs.out_b).view<4>(),
                 all.write_gradient("grad_lse_b", gradients.lse_b, inputs.lse_b).view<3>()};

  Target(like->device).run_rows(&kernel, context);
}

size_t workspace_bytes(const MergeInputs& inputs) {
  check_inputs(inputs);
  return 0;
}

Explanation explain(const MergeInputs& inputs) {
  check_inputs(inputs);
  return {Target(inputs.out_a.device).backend(), text("merge_", inputs.out_a.dtype), 0,
          "One pass over both sides."};
}

}  // namespace softfuse
