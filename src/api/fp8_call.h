// A forward call whose q is FP8, for a kernel that cannot read that. It dequantises into the
// workspace, and makes an ordinary call on the copies.
#pragma once

#include "api/forward_call.h"
#include "ops/attention/dequantise.h"
#include "ops/kv_cache/checks.h"

namespace softfuse {

template <class Inputs>
class Fp8Call {
 public:
  Fp8Call(const AttentionProblem& checked, const Inputs& inputs, DType out_type)
      : checked_(checked), inputs_(inputs) {
    // The CPU computes in float32, and reads FP8 keys and values as they are.
    const bool on_cpu = inputs.q.device.kind == Device::Kind::kCpu;
    const DType dtype = on_cpu ? DType::kFloat32 : result_type(inputs.q.dtype, out_type);
    add_copy({checked.q, checked.query_scale, checked.query_shape(checked.dim), {}}, dtype);
    if (!on_cpu && !checked.pages) {
      add_copy({checked.k, checked.key_scale, checked.key_shape(checked.dim), {}}, dtype);
      add_copy({checked.v, checked.value_scale, checked.key_shape(checked.dim_v), {}}, dtype);
    }
    own_bytes_ = ForwardCall(widened(), inputs).workspace_bytes();
    workspace_.reserve(own_workspace_, own_bytes_);
  }

  size_t workspace_bytes() const { return workspace_.bytes(); }

  Explanation explain() const {
    Explanation explanation = ForwardCall(widened(), inputs_).explain();
    explanation.workspace_bytes = workspace_bytes();
    explanation.reason =
        text(copy_count_ == 1 ? "q is" : "q, k and v are", " dequantised first, to ",
             copies_[0].copy.dtype, ". ", explanation.reason);
    return explanation;
  }

  // A plan holds addresses, so this one is made again once the copies have theirs.
  void run(const AttentionResults& results) {
    workspace_.place(context);
    ForwardCall call(widened(), inputs_);
    call.context = context;
    call.context.workspace = own_workspace_;
    call.context.workspace_bytes = own_bytes_;
    const cuda::SmLimit limit(call.problem.max_sms);
    for (const Dequantise& copy : std::span(copies_, copy_count_)) call.run_rows(&copy, context);
    call.run(results);
  }

  Context context;

 private:
  void add_copy(const Dequantise& given, DType dtype) {
    Dequantise& own = copies_[copy_count_++] = given;
    // Planning reads no tensor, but each needs an address that is aligned as the real one will be.
    alignas(kRegionAlignment) static std::byte placeholder;
    own.copy = {&placeholder, {0, 0, 0, size_of(dtype)}, dtype};
    int64_t bytes = int64_t{own.vecs_per_row()} * kVecWidth * size_of(dtype);
    for (int axis = 2; axis >= 0; --axis) {
      // A broadcast axis stays one, unless the scale varies along it.
      const bool varies = own.source.stride_bytes[axis] != 0 ||
                          (axis == 2 && own.scale.per_head.stride_bytes[0] != 0);
      if (!varies) own.shape[axis] = min(own.shape[axis], 1);
      own.copy.stride_bytes[axis] = own.shape[axis] > 1 ? bytes : 0;
      bytes *= own.shape[axis];
    }
    workspace_.reserve(own.copy.data, bytes);
  }

  AttentionProblem widened() const {
    AttentionProblem problem = checked_;
    problem.q = copies_[0].copy;
    if (copy_count_ == 1) return problem;
    problem.k = copies_[1].copy;
    problem.v = copies_[2].copy;
    problem.key_scale = problem.value_scale = {};
    return problem;
  }

  const AttentionProblem& checked_;
  const Inputs& inputs_;
  Dequantise copies_[3];
  size_t copy_count_ = 0;
  Workspace workspace_;
  std::byte* own_workspace_ = nullptr;
  size_t own_bytes_ = 0;
};

// Returns `use(call)`, for whichever kind of call the inputs need.
auto with_forward_call(const AttentionProblem& checked, const auto& inputs, DType out_type,
                       auto use) {
  if (is_float8(inputs.q.dtype) &&
      !Target(inputs.q.device, inputs.backend).reads_fp8_queries(checked)) {
    Fp8Call call(checked, inputs, out_type);
    return use(call);
  }
  ForwardCall call(checked, inputs);
  return use(call);
}

size_t workspace_bytes_of(const AttentionProblem& checked, const auto& inputs) {
  return with_forward_call(checked, inputs, inputs.q.dtype,
                           [](const auto& call) { return call.workspace_bytes(); });
}

Explanation explanation_of(const AttentionProblem& checked, const auto& inputs) {
  return with_forward_call(checked, inputs, inputs.q.dtype,
                           [](const auto& call) { return call.explain(); });
}

}  // namespace softfuse
