#include "arch/sm80/attention/forward.h"

#include <algorithm>

#include "arch/cuda/device.h"
#include "arch/sm80/architecture.h"
#include "base/rows.h"

namespace softfuse::sm80 {
namespace {

// The wide ones fit any problem.
const Variant* find_variant(const AttentionProblem& problem) {
  const int64_t rows = int64_t{problem.batch.query_count()} * problem.group();
  return std::ranges::find_if(kVariants, [&](const Variant& row) {
    const ForwardShape& shape = row.shape;
    if ((row.use != Use::kTensor) != static_cast<bool>(problem.pages)) return false;
    if (row.use == Use::kPagesForFewQueries &&
        (problem.splitting.is_batch_invariant ||
         rows > int64_t{problem.batch.size()} * shape.rows())) {
      return false;
    }
    return shape.is_wide() ||
           (problem.q.dtype != DType::kFloat32 && 2 * problem.dim <= shape.key_bytes &&
            2 * problem.dim_v <= shape.value_bytes);
  });
}

}  // namespace

const AttentionKernel kAttention{"sm80 kernel", make<ForwardPlan>};

ForwardPlan::ForwardPlan(const AttentionProblem& problem, const Hardware& hardware,
                         const Context& /*context*/)
    : problem_(problem),
      device_(hardware.device),
      variant_(find_variant(problem)),
      occupancy_(mma::fit(shape().footprint(), hardware.shared)),
      kernel_shape_(kernel_shape_for(hardware.sm_count)),
      layout_(problem, kernel_shape_,
              cuda::rows_to_flush(problem, kernel_shape_,
                                  shape().segment_blocks() * shape().block_keys),
              workspace_),
      inputs_(problem, workspace_, cuda::RowReader::kThreads) {}

KernelShape ForwardPlan::kernel_shape_for(int sm_count) const {
  constexpr int kMaxTileHeads = 64;
  const int part_columns = shape().value_bytes / size_of(problem_.q.dtype);
  const int parts = ceil_div(problem_.dim_v, part_columns);
  return {.workers = sm_count * occupancy_.ctas,
          .tile_rows = shape().rows(),
          .max_tile_heads = kMaxTileHeads,
          .block_keys = shape().block_keys,
          .partial_columns = parts * part_columns,
          .partial_parts = parts};
}

bool ForwardPlan::is_plain() const {
  return problem_.modifier.is_plain() && !is_float8(problem_.k.dtype) && !shape().is_wide();
}

bool ForwardPlan::pages_are_vectorized() const {
  return cuda::pages_are_vectorized(problem_, kVecWidth * size_of(problem_.k.dtype));
}

Explanation ForwardPlan::explain() const {
  const std::string heads =
      shape().is_wide() ? "wide" : text('d', shape().key_bytes / 2, 'v', shape().value_bytes / 2);
  std::string reason = text("A GPU with mma.sync, whose shared memory holds ", occupancy_.ctas,
                            " x ", occupancy_.stages, " stages. ", layout_.describe(problem_));
  if (kernel_shape_.partial_parts > 1) {
    reason += text(" Scores are computed ", kernel_shape_.partial_parts,
                   " times, once for each part of the values' columns.");
  }
  reason += inputs_.describe();
  if (problem_.pages && !pages_are_vectorized())
    reason += cuda::Inputs::describe_unaligned_caches();
  return {
      Backend::kSm80,
      text(problem_.pages ? "paged_sm80_" : "attention_forward_sm80_",
           name(cuda::arithmetic_of(problem_)), '_', heads, is_plain() ? "_plain" : "_modified"),
      workspace_bytes(), reason};
}

void ForwardPlan::run(const AttentionResults& results, const Context& context) const {
  std::byte* const workspace = workspace_.base_in(context);
  const cuda::DeviceGuard guard(device_.index);
  ForwardParams params{
      cuda::make_params(problem_, results, layout_.place_in(workspace), kernel_shape_),
      occupancy_.stages, pages_are_vectorized()};
  params.problem.q = inputs_.q.run(workspace, context.stream);
  params.problem.k = inputs_.k.run(workspace, context.stream);
  params.problem.v = inputs_.v.run(workspace, context.stream);

  if (layout_.is_dynamic()) cuda::launch_plan(params, context.stream);
  cuda::with_variant<kVariants>(variant_ - kVariants.data(),
                                is_plain() ? Scores::kPlain : Scores::kBiased,
                                [&]<int kVariant, Scores kScores> {
                                  launch_forward<kVariant, kScores>(params, context.stream);
                                });
  if (layout_.needs_combine()) cuda::launch_combine(params, context.stream);
}

}  // namespace softfuse::sm80
