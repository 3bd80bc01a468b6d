#include "arch/sm90/attention/forward.h"

#include <algorithm>

#include "arch/cuda/device.h"
#include "arch/cuda/tile/fragment_map.h"
#include "arch/sm90/architecture.h"
#include "arch/sm90/attention/params.h"
#include "arch/sm90/tensor_map.h"
#include "base/errors.h"

namespace softfuse::sm90 {
namespace {

// Both kernels load as many as a warpgroup has.
constexpr int kQueryBoxRows = wide::kBoxRows;

// Null if none fits.
const Variant* find_variant(const AttentionProblem& problem) {
  const auto* variant = std::ranges::find_if(kVariants, [&](const Variant& row) {
    return row.source == cuda::source_of(problem) && problem.dim <= row.shape.dim &&
           problem.dim_v <= row.shape.dim_v && row.shape.is_tf32() == problem.allows_tf32;
  });
  return variant == kVariants.end() ? nullptr : variant;
}

std::string refuse_fused(const AttentionProblem& problem) {
  if (cuda::arithmetic_of(problem) == Arithmetic::kFp32) return "it has no full float32";
  if (find_variant(problem) != nullptr) return {};
  ForwardShape widest{};
  for (const Variant& row : kVariants) {
    if (row.source == cuda::source_of(problem) && row.shape.is_tf32() == problem.allows_tf32)
      widest = row.shape;
  }
  return text("the head dims are ", problem.dim, " and ", problem.dim_v,
              ", and the fused kernel's limits are ", widest.dim, " and ", widest.dim_v);
}

std::string refuse_wide(const AttentionProblem& problem) {
  return problem.pages ? "the wide kernel reads no paged cache" : "";
}

const char* find_drawback(const AttentionProblem& problem) {
  constexpr int kFewKeys = 1024;
  constexpr int kFewRows = 1 << 15;
  constexpr int kFewHeads = 16;
  const int width = max(problem.dim, problem.dim_v);
  const bool is_small_decode =
      problem.pages && problem.batch.queries.tokens <= problem.batch.size() &&
      problem.heads <= int64_t{kFewHeads} * problem.kv_heads && width <= 256 &&
      !is_float8(problem.k.dtype) && !problem.splitting.is_batch_invariant;
  if (!is_small_decode) return nullptr;
  if (problem.pages.page_size.value() < kSpanKeys)
    return "several small CTAs gather a decode's short pages better";
  if (width > 192) return "several small CTAs keep more of a decode's wide rows in flight";
  const int keys = min(problem.batch.keys.longest(), problem.band.left);
  const bool is_short =
      keys <= kFewKeys || int64_t{keys} * problem.batch.size() <= kFewRows / problem.kv_heads;
  return is_short ? "several small CTAs start a short decode sooner" : nullptr;
}

template <bool kIsWide>
std::unique_ptr<AttentionPlan> make_plan(const AttentionProblem& problem, const Hardware& hardware,
                                         const Context& /*context*/) {
  return std::make_unique<ForwardPlan>(problem, hardware,
                                       kIsWide ? nullptr : find_variant(problem));
}

bool takes_offsets(const View<4>& cache, const PageTable& pages) {
  const int64_t last_row = cache.offset(pages.page_count - 1, pages.page_size.value() - 1);
  return cache.stride_bytes[0] >= 0 && cache.stride_bytes[1] >= 0 &&
         last_row / cuda::kTmaAlignmentBytes < UINT32_MAX;
}

}  // namespace

const AttentionKernel kAttention{"fused sm90 kernel", make_plan<false>, refuse_fused,
                                 find_drawback};
const AttentionKernel kWideAttention{"wide sm90 kernel", make_plan<true>, refuse_wide};

ForwardPlan::ForwardPlan(const AttentionProblem& problem, const Hardware& hardware,
                         const Variant* variant)
    : problem_(problem),
      device_(hardware.device),
      variant_(variant),
      wide_(variant ? std::nullopt : std::make_optional<wide::Plan>(problem, device_)),
      kernel_shape_(wide_ ? wide_->kernel_shape() : fused_kernel_shape(hardware.sm_count)),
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
  return text(kSourceNames[static_cast<int>(variant_->source)], problem_.q.dtype, "_d", shape().dim,
              "v", shape().dim_v, cuda::suffix(cuda::scores_of(problem_.modifier)));
}

Explanation ForwardPlan::explain() const {
  std::string reason =
      wide_ ? text("A Hopper GPU, and float32 or head dims past 256. ", wide_->describe())
            : text("A Hopper GPU and ", shape().is_tf32() ? "TF32" : "16-bit",
                   " head dims of at most ", shape().dim, '/', shape().dim_v, '.');
  reason += text(' ', layout_.describe(problem_));
  reason += inputs_.describe();
  if (problem_.pages && !pages_take_boxes()) {
    reason += cuda::pages_are_vectorized(problem_, cuda::kTmaAlignmentBytes)
                  ? text(
                        " Pages are gathered row by row, which is slower than TMA: that needs a "
                        "page size that is a multiple of ",
                        kSpanKeys, '.')
                  : cuda::Inputs::describe_unaligned_caches();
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
          fp8_panel_columns(tile_columns));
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
  const bool takes_square_boxes = wide_ || shape().is_tf32();
  params.values =
      key_map(inputs_.v, problem_.dim_v,
              takes_square_boxes ? kPanelRowBytes / size_of(q.dtype) : kernel_shape_.block_keys);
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
    cuda::with_variant<kVariants>(variant_ - kVariants.data(), cuda::scores_of(problem_.modifier),
                                  [&]<int kVariant, Scores kScores> {
                                    launch_forward<kVariant, kScores>(params, context.stream);
                                  });
  }
  if (layout_.needs_combine()) cuda::launch_combine(params, context.stream);
}

}  // namespace softfuse::sm90
