#include "arch/cuda/team.cuh"
#include "arch/cuda/vocab/back_end.h"

namespace softfuse::vocab {

// Float32 operands are packed as three bfloat16 planes.
HeadForm GpuBackEnd::form_of(const Rows& rows, bool is_filtered) const {
  const Row& row = rows.first;
  const bool has_planes = row.dtype == DType::kFloat32;
  const View<4> weight{row.data, {0, 0, rows.stride_bytes[0], row.stride_bytes[0]}, row.dtype};
  return {.format = {has_planes ? DType::kBFloat16 : row.dtype, has_planes ? 3 : 1},
          .tile_columns = logit_columns(has_planes),
          .reads_weight_in_place =
              !has_planes && can_read(reader(), weight, row.width) && !is_filtered};
}

Abilities GpuBackEnd::abilities(const Problem& problem) const {
  return {
      .head = form_of(problem.weight, problem.is_filtered()),
      .teacher = form_of(problem.teacher.weight, false),
      .workers = pairs(),
      .rounds_in_gemm = problem.weight.first.dtype != DType::kFloat32,
      .sort_bytes = problem.is_filtered()
                        ? run_sort({.count = max(problem.vocab_size, problem.positions)}, nullptr)
                        : 0};
}

std::string GpuBackEnd::kernel_name(const Problem& problem) const {
  return text("loss_", problem.weight.first.dtype);
}

void GpuBackEnd::run(const AuxKernel& kernel, int64_t items, int /*item_values*/) const {
  std::visit([&](const auto& chosen) { cuda::launch_aux_kernel(chosen, items, context_.stream); },
             kernel);
}

void GpuBackEnd::sort(const Sorting& sorting) const { run_sort(sorting, context_.stream); }

}  // namespace softfuse::vocab
