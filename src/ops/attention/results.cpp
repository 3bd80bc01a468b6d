#include "ops/attention/results.h"

#include "base/argument.h"
#include "base/errors.h"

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
                               bool has_lse_residual) {
  const Argument out("out", outputs.out);
  check_out(out, like, dim).is_writable();
  AttentionResults results{out.view<4>(), {}};
  if (outputs.lse) {
    const Argument lse("lse", *outputs.lse);
    results.lse = check_lse(lse, out);
    lse.is_writable().is_apart_from("out", outputs.out);
  }
  if (outputs.lse_residual) {
    require(has_lse_residual && outputs.lse,
            "lse_residual is given; only attention has one, and only beside its lse");
    const Argument residual("lse_residual", *outputs.lse_residual);
    results.lse_residual = check_lse(residual, out);
    residual.is_writable().is_apart_from("out", outputs.out).is_apart_from("lse", outputs.lse);
  }
  return results;
}

void check_apart(const AttentionOutputs& outputs, const char* name,
                 const std::optional<Tensor>& input) {
  if (!input) return;
  Argument("out", outputs.out).is_apart_from(name, input);
  if (outputs.lse) Argument("lse", *outputs.lse).is_apart_from(name, input);
  if (outputs.lse_residual)
    Argument("lse_residual", *outputs.lse_residual).is_apart_from(name, input);
}

}  // namespace softfuse
