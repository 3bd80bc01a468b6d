#include "arch/cuda/vocab/back_end.h"

#include "base/errors.h"

namespace softfuse::vocab {

// Float32 operands are packed as three bfloat16 planes.
Abilities GpuBackEnd::abilities(const Problem& problem) const {
  const Row& row = problem.weight.first;
  const bool has_planes = row.dtype == DType::kFloat32;
  const View<4> weight{
      row.data, {0, 0, problem.weight.stride_bytes[0], row.stride_bytes[0]}, row.dtype};
  return {.format = has_planes ? NumberFormat{DType::kBFloat16, 3} : NumberFormat{row.dtype},
          .tile_columns = logit_columns(has_planes),
          .workers = pairs(),
          .reads_weight_in_place =
              !has_planes && can_read(reader(), weight, row.width) && !problem.is_filtered(),
          .rounds_in_gemm = !has_planes,
          .sort_bytes =
              problem.is_filtered() ? sort_bytes(max(problem.vocab_size, problem.positions)) : 0};
}

std::string GpuBackEnd::kernel_name(const Problem& problem) const {
  return text("loss_", problem.weight.first.dtype);
}

}  // namespace softfuse::vocab
