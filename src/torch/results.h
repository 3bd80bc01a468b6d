// The results of the operators that give an out and an lse.
#pragma once

#include <optional>

#include "call.h"

namespace softfuse::binding {

// `like` is a checked q or out. An operator always has this result; unwanted, it is empty.
inline std::optional<Tensor> add_lse(Call& call, const Tensor& like, bool is_wanted) {
  const Dims& shape = like.shape;
  const Dims full =
      shape.rank() == 4 ? Dims{shape[0], shape[2], shape[1]} : Dims{shape[1], shape[0]};
  const Tensor lse = call.add_result(is_wanted ? full : Dims{0}, DType::kFloat32, like.device);
  return is_wanted ? std::optional(lse) : std::nullopt;
}

inline Tensor add_out(Call& call, const Tensor& q, const Tensor& v) {
  Dims shape = q.shape;
  shape[-1] = v.shape[-1];
  return call.add_result(shape, q.dtype, q.device);
}

// Runs `attend` on inputs that have been taken from the call. `return_lse` follows them, and then
// perhaps an out.
template <bool kTakesOut, class Inputs, class Attend>
void run_attention(Call& call, const Inputs& inputs, const Tensor& v, Attend attend) {
  const bool return_lse = call.take<bool>();
  AttentionOutputs outputs;
  if (kTakesOut) outputs.out = call.take_tensor("out");
  call.check_arguments();

  const size_t scratch_bytes = workspace_bytes(inputs);
  if (!kTakesOut) outputs.out = add_out(call, inputs.q, v);
  outputs.lse = add_lse(call, inputs.q, return_lse);
  call.run(inputs.q.device, scratch_bytes,
           [&](const Context& context) { attend(inputs, outputs, context); });
}

}  // namespace softfuse::binding
