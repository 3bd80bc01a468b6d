// The results of the operators that give an out and an lse.
#pragma once

#include <optional>

#include "call.h"

namespace softfuse::binding {

// `like` is a checked q or out.
inline Dims lse_shape(const Tensor& like) {
  const Dims& shape = like.shape;
  return shape.rank() == 4 ? Dims{shape[0], shape[2], shape[1]} : Dims{shape[1], shape[0]};
}

inline Tensor add_like(Call& call, const Tensor& like) {
  return call.add_result(like.shape, like.dtype, like.device);
}

// One that is not wanted is empty.
inline std::optional<Tensor> add_lse_if(bool is_wanted, Call& call, const Tensor& q) {
  const Tensor lse = call.add_result(is_wanted ? lse_shape(q) : Dims{0}, DType::kFloat32, q.device);
  return is_wanted ? std::optional(lse) : std::nullopt;
}

}  // namespace softfuse::binding
