#include "arch/sm80/attention/forward.h"

#include <utility>

#include "arch/cuda/device.h"
#include "base/rows.h"

namespace softfuse::sm80 {
namespace {

int choose_shape(const AttentionProblem& problem) {
  if (problem.q.dtype == DType::kFloat32) return kWideShape;
  const auto fits = [&](int index) {
    return 2 * problem.dim <= kShapes[index].key_bytes &&
           2 * problem.dim_v <= kShapes[index].value_bytes;
  };
  const bool may_suit_batch = problem.pages && !problem.splitting.is_batch_invariant;
  const int64_t rows = int64_t{problem.batch.query_count()} * problem.group();
  for (int index = kWideShape + 1; may_suit_batch && index < std::ssize(kShapes); ++index) {
    if (fits(index) && rows <= int64_t{problem.batch.size()} * kShapes[index].rows()) return index;
  }
  int index = 0;
  while (index < kWideShape && !fits(index)) ++index;
  return index;
}

template <int kShape>
void launch_shape(const ForwardParams& params, bool is_plain, void* stream) {
  constexpr Scores kLeanest = kShape == kWideShape ? Scores::kBiased : Scores::kPlain;
  constexpr bool kIsOnlyPaged = kShape > kWideShape;
  static constexpr std::array kLaunchers = {
      std::array{&launch_forward<kShape, kIsOnlyPaged, Scores::kBiased>,
                 &launch_forward<kShape, kIsOnlyPaged, kLeanest>},
      std::array{&launch_forward<kShape, true, Scores::kBiased>,
                 &launch_forward<kShape, true, kLeanest>}};
  kLaunchers[params.problem.pages ? 1 : 0][is_plain ? 1 : 0](params, stream);
}

}  // namespace

ForwardPlan::ForwardPlan(const AttentionProblem& problem, Device device, const Hardware& hardware)
    : problem_(problem),
      device_(device),
      shape_index_(choose_shape(problem)),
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
  if (problem_.pages && !pages_are_vectorized()) reason += cuda::Inputs::describe_awkward_caches();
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

  static constexpr std::array kLaunchers = {&launch_shape<0>, &launch_shape<1>, &launch_shape<2>,
                                            &launch_shape<3>, &launch_shape<4>, &launch_shape<5>,
                                            &launch_shape<6>};
  static_assert(kLaunchers.size() == kShapes.size());
  if (layout_.is_dynamic()) cuda::launch_plan(params, context.stream);
  kLaunchers[shape_index_](params, is_plain(), context.stream);
  if (layout_.needs_combine()) cuda::launch_combine(params, context.stream);
}

}  // namespace softfuse::sm80
