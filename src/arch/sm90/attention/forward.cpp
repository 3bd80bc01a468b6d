#include "arch/sm90/attention/forward.h"

#include <algorithm>
#include <utility>

#include "arch/cuda/device.h"
#include "arch/cuda/tile/fragment_map.h"
#include "arch/sm90/attention/params.h"
#include "arch/sm90/tensor_map.h"
#include "base/errors.h"

namespace softfuse::sm90 {
namespace {

constexpr int kUnfused = -1;
// Both kernels load as many as a warpgroup has.
constexpr int kQueryBoxRows = wide::kBoxRows;

int choose_shape(const AttentionProblem& problem) {
  const auto shapes = shapes_for(cuda::source_of(problem));
  const bool is_float = problem.q.dtype == DType::kFloat32;
  const auto shape = std::ranges::find_if(shapes, [&](const ForwardShape& candidate) {
    return problem.dim <= candidate.dim && problem.dim_v <= candidate.dim_v &&
           candidate.is_tf32() == is_float;
  });
  const auto index = static_cast<int>(shape - shapes.begin());
  if (!problem.pages)
    return shape == shapes.end() || (is_float && !problem.allows_tf32) ? kUnfused : index;
  require(shape != shapes.end(), "k_cache and v_cache have head sizes ", problem.dim, " and ",
          problem.dim_v, "; for \"sm90\" their limits are ", shapes.back().dim, " and ",
          shapes.back().dim_v);
  return index;
}

bool takes_offsets(const View<4>& cache, const PageTable& pages) {
  const int64_t last_row = cache.offset(pages.page_count - 1, pages.page_size.value() - 1);
  return cache.stride_bytes[0] >= 0 && cache.stride_bytes[1] >= 0 &&
         last_row / cuda::kTmaAlignmentBytes < UINT32_MAX;
}

using Launchers =
    std::array<std::array<void (*)(const ForwardParams&, void*), 3>, kTensorShapes.size()>;

template <Source kSource, size_t... kShape>
constexpr Launchers launchers_for(std::index_sequence<kShape...> /*shapes*/) {
  return {std::array{&launch_forward<kSource, kShape, Scores::kPlain>,
                     &launch_forward<kSource, kShape, Scores::kModified>,
                     &launch_forward<kSource, kShape, Scores::kBiased>}...};
}

constexpr auto kPagedShapes = std::make_index_sequence<kHalfShapes.size()>();
constexpr std::array kLaunchers = {
    launchers_for<Source::kTensor>(std::make_index_sequence<kTensorShapes.size()>()),
    launchers_for<Source::kPages>(kPagedShapes), launchers_for<Source::kFp8Pages>(kPagedShapes)};

}  // namespace

// Several small blocks start sooner than one large one, and gather rows better.
bool ForwardPlan::is_fastest(const AttentionProblem& problem) {
  constexpr int kFewKeys = 1024;
  constexpr int kFewRows = 1 << 15;
  constexpr int kFewHeads = 16;
  if (!problem.pages) return true;
  if (problem.dim > kHalfShapes.back().dim || problem.dim_v > kHalfShapes.back().dim_v)
    return false;
  const int width = max(problem.dim, problem.dim_v);
  const bool is_small_decode = problem.batch.queries.tokens <= problem.batch.size() &&
                               problem.heads <= int64_t{kFewHeads} * problem.kv_heads &&
                               width <= 256 && !is_float8(problem.k.dtype) &&
                               !problem.splitting.is_batch_invariant;
  const int keys = min(problem.batch.keys.longest(), problem.band.left);
  const int64_t rows = int64_t{keys} * problem.batch.size();
  return !is_small_decode ||
         (width <= 192 && keys > kFewKeys && rows > kFewRows / max(problem.kv_heads, 1) &&
          problem.pages.page_size.value() >= kSpanKeys);
}

ForwardPlan::ForwardPlan(const AttentionProblem& problem, Device device, int sm_count)
    : problem_(problem),
      device_(device),
      source_(cuda::source_of(problem)),
      shape_index_(choose_shape(problem)),
      wide_(shape_index_ == kUnfused ? std::make_optional<wide::Plan>(problem, device)
                                     : std::nullopt),
      kernel_shape_(wide_ ? wide_->kernel_shape() : fused_kernel_shape(sm_count)),
      layout_(problem, kernel_shape_,
              cuda::rows_to_flush(problem, kernel_shape_,
                                  wide_ ? wide_->segment_keys() : cuda::kMaxSummedKeys),
              workspace_),
      inputs_(problem, workspace_, cuda::RowReader::kTma) {
  if (wide_) wide_->reserve_probs(layout_->workers, workspace_);
}

KernelShape ForwardPlan::fused_kernel_shape(int sm_count) const {
  return {.workers = sm_count,
          .tile_rows = shape().rows(),
          .max_tile_heads = kQueryBoxRows,
          .block_keys = shape().block_keys,
          .partial_columns = shape().dim_v,
          .key_alignment = problem_.pages ? kSpanKeys : 1,
          .partial_parts = shape().value_parts};
}

bool ForwardPlan::pages_take_boxes() const {
  return problem_.pages.page_size.value() % kSpanKeys == 0 && problem_.pages.page_count > 0 &&
         cuda::tma_can_address(problem_.k) && cuda::tma_can_address(problem_.v);
}

std::string ForwardPlan::fused_kernel_name() const {
  static constexpr const char* kSourceNames[] = {"attention_forward_", "paged_", "paged_fp8_"};
  return text(kSourceNames[static_cast<int>(source_)], problem_.q.dtype, "_d", shape().dim, "v",
              shape().dim_v, cuda::suffix(cuda::scores_of(problem_.modifier)));
}

Explanation ForwardPlan::explain() const {
  std::string reason =
      wide_ ? text("A Hopper GPU, and float32 or heads past 256. ", wide_->describe())
            : text("A Hopper GPU and ", shape().is_tf32() ? "TF32" : "16-bit", " heads of at most ",
                   shape().dim, '/', shape().dim_v, '.');
  reason += text(' ', layout_.describe(problem_));
  reason += inputs_.describe();
  if (problem_.pages && !pages_take_boxes()) {
    reason += cuda::pages_are_vectorized(problem_, cuda::kTmaAlignmentBytes)
                  ? text(
                        " Pages are gathered row by row, which is slower than TMA: that needs a "
                        "page size that is a multiple of ",
                        kSpanKeys, '.')
                  : cuda::Inputs::describe_awkward_caches();
  }
  return {Backend::kSm90, wide_ ? wide_->kernel_name() : fused_kernel_name(), workspace_bytes(),
          reason};
}

void ForwardPlan::map_inputs(ForwardParams& params, std::byte* workspace, void* stream) const {
  const View<4> q = inputs_.q.run(workspace, stream);
  const auto query_map = [&](TileShape tile) {
    return cuda::make_row_map(
        q, problem_.query_shape(problem_.dim),
        {tile.heads(), kQueryBoxRows / tile.heads(), tile.tokens, problem_.allows_tf32});
  };
  const TileShape prefill = layout_->tilings[kPrefills].shape;
  const TileShape decode = layout_->tilings[kDecodes].shape;
  params.prefill_queries = query_map(prefill);
  if (layout_->is_planned() && decode.tokens != prefill.tokens)
    params.decode_queries = query_map(decode);

  if (problem_.pages) {
    params.pages_are_vectorized = cuda::pages_are_vectorized(problem_, cuda::kTmaAlignmentBytes);
    params.pages_take_boxes = pages_take_boxes();
    params.pages_take_offsets = !params.pages_take_boxes && params.pages_are_vectorized &&
                                takes_offsets(problem_.k, problem_.pages) &&
                                takes_offsets(problem_.v, problem_.pages);
    if (!params.pages_take_boxes) return;
    const auto page_map = [&](const View<4>& cache, int columns, int tile_columns) {
      const PageTable& pages = problem_.pages;
      return cuda::make_page_map(
          cache, {pages.page_count, pages.page_size.value(), problem_.kv_heads, columns}, kSpanKeys,
          narrow_panel_columns(tile_columns));
    };
    params.keys = page_map(problem_.k, problem_.dim, shape().dim);
    params.values = page_map(problem_.v, problem_.dim_v, shape().dim_v);
    return;
  }
  const auto key_map = [&](const cuda::Repack& input, int columns, int box_keys) {
    const cuda::RowBox box{1, box_keys, kernel_shape_.block_keys, problem_.allows_tf32};
    // A map cannot be empty. Without keys every box is all zeros, so any memory will do.
    if (problem_.batch.keys.tokens == 0) {
      return cuda::make_row_map(q, problem_.query_shape(problem_.dim), box);
    }
    return cuda::make_row_map(input.run(workspace, stream), problem_.key_shape(columns), box);
  };
  params.keys = key_map(inputs_.k, problem_.dim, wide_ ? wide::kBoxRows : kernel_shape_.block_keys);
  const bool takes_squares = wide_ || shape().is_tf32();
  params.values =
      key_map(inputs_.v, problem_.dim_v,
              takes_squares ? kPanelRowBytes / size_of(q.dtype) : kernel_shape_.block_keys);
}

void ForwardPlan::map_out(ForwardParams& params) const {
  const View<4>& out = params.results.out;
  params.out_takes_tma =
      params.out_is_vectorized && size_of(out.dtype) == 2 && cuda::tma_can_address(out);
  if (!params.out_takes_tma) return;
  // Each warp stores its own rows.
  const TileShape box =
      TileShape::packing(kWarpRows, layout_->tilings[kPrefills].shape.heads(), kWarpRows);
  params.out = cuda::make_row_map(out, problem_.query_shape(problem_.dim_v),
                                  {box.heads(), box.tokens, box.tokens});
}

void ForwardPlan::run(const AttentionResults& results, const Context& context) const {
  std::byte* const workspace = workspace_.base_in(context);
  const cuda::DeviceGuard guard(device_.index);
  ForwardParams params{};
  static_cast<cuda::CommonParams&>(params) =
      cuda::make_params(problem_, results, layout_.place_in(workspace), kernel_shape_);
  map_out(params);
  map_inputs(params, workspace, context.stream);

  if (layout_.is_dynamic()) cuda::launch_plan(params, context.stream);
  if (wide_) {
    wide_->launch(params, workspace, context.stream);
  } else {
    const auto scores = static_cast<int>(cuda::scores_of(problem_.modifier));
    kLaunchers[static_cast<int>(source_)][shape_index_][scores](params, context.stream);
  }
  if (layout_.needs_combine()) cuda::launch_combine(params, context.stream);
}

}  // namespace softfuse::sm90
