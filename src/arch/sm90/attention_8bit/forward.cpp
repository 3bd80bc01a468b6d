// The host's side of Hopper's 8-bit forward kernel.
#include <algorithm>

#include "arch/cuda/attention/forward.h"
#include "arch/sm90/architecture.h"
#include "arch/sm90/attention/page_maps.h"
#include "arch/sm90/attention_8bit/params.h"

namespace softfuse::sm90 {
namespace eight_bit {
namespace {

const Variant* find_variant(const AttentionProblem& problem) {
  return std::ranges::find_if(kVariants, [&](const Variant& row) {
    return row.source == source_of(problem) && problem.dim <= row.shape.dim &&
           problem.dim_v <= row.shape.dim_v && (!row.shape.is_mla() || has_values_in_keys(problem));
  });
}

int64_t usual_length(const Batch& batch, const Offsets& side) {
  return batch.is_packed() ? side.tokens / max(batch.size(), 1) : side.tokens;
}

std::string refuse(const AttentionProblem& problem) {
  const Batch& batch = problem.batch;
  if (source_of(problem) == Source::kScaledPages) return "it takes no scales for each token";
  if (source_of(problem) != Source::kPages && find_variant(problem) == kVariants.end())
    return text("its head dims are at most ", kWidestTensor, ", but for MLA's pages");
  // Last, since an FP8 q that the kernel cannot serve has been widened by now.
  if (problem.pages) return is_float8(problem.q.dtype) ? "" : "it reads pages only under an FP8 q";
  if (problem.limits_sms()) return "its quantising takes every SM";
  if (batch.size() == 0 || usual_length(batch, batch.keys) < kBlockKeys / 2)
    return text("each sequence would take the memory of ", kBlockKeys, " keys");
  return {};
}

const char* find_drawback(const AttentionProblem& problem) {
  constexpr int kLeastLength = 8192;
  if (problem.pages) return nullptr;
  if (find_variant(problem) == kVariants.begin())
    return "its longer softmax bounds small head dims";
  // FP8 inputs need a pass either way.
  if (is_float8(problem.q.dtype)) return nullptr;
  const Batch& batch = problem.batch;
  const Band band = problem.mask.band;
  const int64_t keys = min(usual_length(batch, batch.keys), int64_t{band.left} + band.right);
  const int64_t rows = usual_length(batch, batch.queries) * problem.group();
  return min(keys, rows) < kLeastLength ? "quantising would cost more than it saves" : nullptr;
}

KernelShape kernel_shape_of(const AttentionProblem& problem, const Hardware& hardware) {
  const Shape& shape = find_variant(problem)->shape;
  return {.workers = problem.count_workers(hardware.sm_count),
          .tile_rows = shape.row_groups() * kWarpgroupRows,
          .max_tile_heads = kWarpgroupRows,
          .block_keys = shape.block_keys(),
          .partial_columns = shape.dim_v,
          .key_alignment = shape.block_keys(),
          .partial_parts = shape.value_parts(),
          .segment_blocks = cuda::kMaxSummedKeys / shape.block_keys(),
          .tiles_in_hand = kWorkStages};
}

class EightBitPlan : public cuda::ForwardPlan {
 public:
  EightBitPlan(const AttentionProblem& problem, const Hardware& hardware,
               const Context& /*context*/)
      : ForwardPlan(problem, hardware.device, kernel_shape_of(problem, hardware),
                    cuda::RowReader::kThreads),
        variant_(*find_variant(problem)),
        pages_(problem, kSpanKeys, pages_are_vectorized(cuda::kTmaAlignmentBytes)) {
    if (!problem.pages) reserve_copy(problem);
  }

  Explanation explain() const override {
    const Shape& shape = variant_.shape;
    const char* const rounding = problem_.pages ? "P is rounded to FP8. "
                                 : quantises() ? "q and k are rounded to INT8, and v and P to FP8. "
                                               : "k and v are copied, and P is rounded to FP8. ";
    return {.kernel = text(problem_.pages ? "paged" : "attention", "_8bit_", problem_.q.dtype, "_d",
                           shape.dim, 'v', shape.dim_v, cuda::suffix(scores())),
            .reason = text("A Hopper GPU and precision fp8. ", rounding,
                           describe(pages_.reads_elements()), pages_.describe())};
  }

 private:
  bool quantises() const { return !is_float8(problem_.q.dtype); }

  Scores scores() const {
    return variant_.local_bytes.leanest_for(problem_.dropout ? Scores::kGeneral
                                                             : cuda::scores_of(problem_));
  }

  void reserve_copy(const AttentionProblem& problem) {
    const Batch& batch = problem.batch;
    const int64_t slots =
        1 + (batch.is_packed() ? int64_t{batch.keys.tokens / kBlockKeys} + batch.size()
                               : int64_t{ceil_div(batch.keys.tokens, kBlockKeys)} * batch.size());
    const int64_t count = slots * problem.kv_heads;
    require(count <= INT32_MAX / 2, "this call has ", count, " blocks of keys; the limit is ",
            INT32_MAX / 2);
    Blocks& blocks =
        own_.blocks = {variant_.shape.dim, variant_.shape.dim_v, static_cast<int>(slots)};
    workspace.reserve(blocks.keys, count * block_bytes(blocks.dim));
    workspace.reserve(blocks.values, count * block_bytes(blocks.dim_v));
    if (problem.mask.needs_lists())
      workspace.reserve(blocks.live_words,
                        (problem.mask.varies_with_head ? count : slots) * kBlockWords);
    if (batch.is_packed()) {
      workspace.reserve(blocks.sequences, batch.size());
      workspace.reserve(blocks.owners, slots);
    }
    if (quantises())
      workspace.reserve(own_.channels, size_t{1} * batch.size() * problem.kv_heads * blocks.dim);
  }

  void launch_tiles(const cuda::CommonParams& common, void* stream) const override {
    Params params{{common}, own_};
    if (problem_.pages) {
      pages_.add_to(params, kPanelRowBytes, kPanelRowBytes, /*is_swizzled=*/true);
    } else {
      const QuantiseParams before{common, own_};
      launch_find_live_keys(before, stream);
      if (quantises()) launch_measure_channels(before, stream);
      launch_quantise(before, stream);
    }
    map_out(params);
    cuda::with_variant<kVariants>(
        &variant_ - kVariants.data(), scores(),
        [&]<int kVariant, Scores kScores> { launch_forward<kVariant, kScores>(params, stream); });
  }

  const Variant& variant_;
  PageMaps pages_;
  Quantisation own_{};
};

}  // namespace
}  // namespace eight_bit

const AttentionKernel k8BitAttention{"8-bit sm90 kernel", make<eight_bit::EightBitPlan>,
                                     eight_bit::refuse, eight_bit::find_drawback,
                                     /*has_8_bit_gemms=*/true};

}  // namespace softfuse::sm90
