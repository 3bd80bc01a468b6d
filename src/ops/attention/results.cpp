#include "ops/attention/results.h"

#include "base/argument.h"
#include "base/errors.h"
#include "base/outputs.h"

namespace softfuse {

View<3> check_lse(const Argument& lse, const Argument& out) {
  lse.has_type({DType::kFloat32}).is_beside(out);
  const Dims& shape = out->shape;
  if (out.rank() == 4) {
    lse.has_shape({shape[0], shape[2], shape[1]}, "[B, Hq, Sq]");
  } else {
    lse.has_shape({shape[1], shape[0]}, "[Hq, Tq]");
  }
  return lse.view<3>();
}

const Argument& check_out(const Argument& out, const Argument& like, int64_t dim) {
  Dims shape = like->shape;
  shape[-1] = dim;
  return out.is_beside(like).has_shape(shape,
                                       shape.rank() == 4 ? "[B, Sq, Hq, Dv]" : "[Tq, Hq, Dv]");
}

AttentionResults check_results(const AttentionOutputs& outputs, const Argument& like, int64_t dim,
                               NamedTensors inputs, bool has_lse_residual) {
  const auto write = [&](const char* name, const Tensor& tensor) {
    check_apart(Argument(name, tensor).is_writable(), inputs);
    inputs.emplace_back(name, tensor);
  };
  const Argument out("out", outputs.out);
  AttentionResults results{check_out(out, like, dim).view<4>(), {}};
  write("out", outputs.out);
  if (outputs.lse) {
    results.lse = check_lse(Argument("lse", *outputs.lse), out);
    write("lse", *outputs.lse);
  }
  if (outputs.lse_residual) {
    require(has_lse_residual && outputs.lse,
            "lse_residual is given; only attention has one, and only beside its lse");
    results.lse_residual = check_lse(Argument("lse_residual", *outputs.lse_residual), out);
    write("lse_residual", *outputs.lse_residual);
  }
  return results;
}

}  // namespace softfuse
