// The host's side of Hopper's fused forward kernel.
#include <algorithm>

#include "arch/cuda/attention/forward.h"
#include "arch/cuda/tile/fragment_map.h"
#include "arch/sm90/architecture.h"
#include "arch/sm90/attention/page_maps.h"
#include "arch/sm90/attention_mla/variants.h"
#include "arch/sm90/bias_map.h"

namespace softfuse::sm90 {
namespace {

bool is_deepseeks_cache(const AttentionProblem& problem) {
  const ScaledRows& keys = problem.scaled_keys;
  const TokenScales& of_values = problem.scaled_values.scales;
  const int group = keys.scales.group_columns.value();
  return keys.scales && problem.k.dtype == DType::kFloat8E4M3 && problem.dim == mla::kDim &&
         keys.fp8_columns == mla::kLatents && problem.dim_v <= mla::kLatents &&
         has_values_in_keys(problem) && is_same_view(keys.scales.values, of_values.values) &&
         group == of_values.group_columns.value() && group % mla::kGroupColumns == 0 &&
         problem.k.rows_aligned_to(cuda::kTmaAlignmentBytes) &&
         keys.rope.rows_aligned_to(cuda::kTmaAlignmentBytes);
}

std::string refuse_scales(const AttentionProblem& problem) {
  if (is_deepseeks_cache(problem)) {
    return cuda::scores_of(problem) == Scores::kPlain
               ? ""
               : "it reads DeepSeek's cache only with plain scores";
  }
  if (problem.scaled_keys.scales.group_columns.value() < problem.dim ||
      problem.scaled_values.scales.group_columns.value() < problem.dim_v)
    return "it takes one scale for a whole row, unless the cache is DeepSeek's";
  const bool has_words = problem.k.rows_aligned_to(kWordBytes) && problem.dim % kWordBytes == 0 &&
                         problem.v.rows_aligned_to(kWordBytes) && problem.dim_v % kWordBytes == 0;
  return has_words ? "" : "it reads rows that have scales in aligned words of 4 bytes";
}

// Null if none fits.
const Variant* find_variant(const AttentionProblem& problem) {
  if (is_deepseeks_cache(problem)) return &kVariants[mla::fused_variant_for(Source::kScaledPages)];
  const auto* variant = std::ranges::find_if(kVariants, [&](const Variant& row) {
    return row.source == source_of(problem) && problem.dim <= row.shape.dim &&
           problem.dim_v <= row.shape.dim_v && row.shape.is_tf32() == problem.allows_tf32 &&
           row.local_bytes.serves(cuda::scores_of(problem));
  });
  return variant == kVariants.end() ? nullptr : variant;
}

std::string refuse(const AttentionProblem& problem) {
  if (cuda::arithmetic_of(problem) == Arithmetic::kFp32) return "it has no full float32";
  if (source_of(problem) == Source::kScaledPages) {
    if (std::string cause = refuse_scales(problem); !cause.empty()) return cause;
  }
  if (problem.k.dtype == DType::kFloat8E4M3Fnuz) return "it reads no float8_e4m3fnuz";
  if (find_variant(problem) != nullptr) return {};
  ForwardShape widest{};
  for (const Variant& row : kVariants) {
    if (row.source == source_of(problem) && row.shape.is_tf32() == problem.allows_tf32)
      widest = row.shape;
  }
  return text("the head dims are ", problem.dim, " and ", problem.dim_v,
              ", and the fused kernel's limits are ", widest.dim, " and ", widest.dim_v);
}

// Whether the sequences, on average, have so few queries and heads in a group.
bool has_small_tiles(const AttentionProblem& problem, int most_queries, int most_rows) {
  const int64_t sequences = problem.batch.size();
  const int64_t queries = problem.batch.queries.tokens;
  return queries <= most_queries * sequences && queries * problem.group() <= most_rows * sequences;
}

const char* find_drawback(const AttentionProblem& problem) {
  constexpr int kFewKeys = 1024;
  constexpr int kFewRows = 1 << 15;
  const int width = max(problem.dim, problem.dim_v);
  if (!problem.pages || width > 256 || is_float8(problem.k.dtype) ||
      problem.splitting.is_batch_invariant || problem.limits_sms())
    return nullptr;
  const bool is_decode = has_small_tiles(problem, /*most_queries=*/1, /*most_rows=*/16);
  const bool is_draft = has_small_tiles(problem, /*most_queries=*/8, /*most_rows=*/32) &&
                        cuda::scores_of(problem) == Scores::kPlain;
  const int page_size = problem.pages.page_size.value();
  if (is_decode && (page_size < kSpanKeys || page_size % kSmallBoxKeys != 0))
    return "several small CTAs gather a decode's short or odd pages better";
  if (is_decode && width > 192)
    return "several small CTAs keep more of a decode's wide rows in flight";
  const int keys = min(problem.batch.keys.longest(), problem.mask.band.left);
  const bool is_short =
      keys <= kFewKeys || int64_t{keys} * problem.batch.size() <= kFewRows / problem.kv_heads;
  return is_short && (is_decode || is_draft) ? "several small CTAs start a short decode sooner"
                                             : nullptr;
}

Scores choose_scores(const AttentionProblem& problem, const Variant& variant) {
  Scores needed = cuda::scores_of(problem);
  if (problem.pages && needed == Scores::kMasked) needed = Scores::kMaskedModified;
  if (BiasMap::serves(problem, sizeof(float), /*aligns_end=*/false)) needed = Scores::kBiased;
  return variant.local_bytes.leanest_for(needed);
}

bool is_mla(const AttentionProblem& problem, const ForwardShape& shape, Scores scores) {
  return shape.dim == mla::kDim && scores == Scores::kPlain && has_values_in_keys(problem);
}

KernelShape kernel_shape_of(const AttentionProblem& problem, const ForwardShape& shape,
                            Scores scores, int workers) {
  // A bias has one map, so all its tiles have one shape.
  const bool stages_bias = scores == Scores::kBiased;
  const int group = max(problem.group(), 1);
  const int block_keys = is_mla(problem, shape, scores) ? mla::kBlockKeys : shape.block_keys;
  // Memory bounds such tiles, so finding their keys in L2 counts for more than an even finish. But
  // three consumers need their lone tiles in a row, to take several at once.
  constexpr int kFewKeys = 256;
  const bool has_short_tiles = !problem.batch.is_packed() && !problem.mask.needs_lists() &&
                               problem.batch.keys.tokens <= kFewKeys && shape.consumers == 2;
  return {.workers = workers,
          .tile_rows = shape.rows(),
          .max_tile_heads = stages_bias ? min(group & -group, kWarpgroupRows) : kWarpgroupRows,
          .block_keys = block_keys,
          .partial_columns = shape.dim_v,
          .key_alignment = problem.pages ? kSpanKeys
                           : stages_bias ? kBiasAlignment
                                         : 1,
          .partial_parts = shape.value_parts,
          .segment_blocks = cuda::kMaxSummedKeys / block_keys,
          .tiles_in_hand = kWorkStages,
          .block_parts = shape.block_parts(scores),
          .may_schedule_statically = !cuda::has_lists(scores),
          .keeps_heads_together = has_short_tiles};
}

class FusedPlan : public cuda::ForwardPlan {
 public:
  FusedPlan(const AttentionProblem& problem, const Hardware& hardware, const Variant& variant,
            Scores scores)
      : ForwardPlan(problem, hardware.device,
                    kernel_shape_of(problem, variant.shape, scores,
                                    problem.count_workers(hardware.sm_count)),
                    cuda::RowReader::kTma),
        variant_(variant),
        scores_(scores),
        pages_(problem,
               source_of(problem) == Source::kPages && !is_mla() ? kSmallBoxKeys : kSpanKeys,
               is_scaled() || pages_are_vectorized(cuda::kTmaAlignmentBytes)) {
    if (scores == Scores::kBiased) bias_.plan(problem, /*aligns_end=*/false, workspace);
  }

  Explanation explain() const override {
    const ForwardShape& shape = variant_.shape;
    std::string reason = text("A Hopper GPU and ", shape.is_tf32() ? "TF32" : "16-bit",
                              " head dims of at most ", shape.dim, '/', shape.dim_v, ". ",
                              describe(pages_.reads_elements()), bias_.describe());
    if (!is_deepseeks()) reason += pages_.describe();
    static constexpr const char* kSourceNames[] = {"attention_forward_", "paged_", "paged_fp8_",
                                                   "paged_scaled_"};
    if (is_mla())
      reason += " The values are the keys' first columns, so each block is loaded once.";
    return {
        .kernel = text(kSourceNames[static_cast<int>(source_of(problem_))], problem_.q.dtype, "_d",
                       shape.dim, 'v', shape.dim_v, is_mla() ? "_mla" : cuda::suffix(scores_)),
        .reason = reason};
  }

 private:
  void launch_tiles(const cuda::CommonParams& common, void* stream) const override {
    const int keys = shape_.block_keys / shape_.block_parts;
    ForwardParams params = make_params(
        common, keys, problem_.allows_tf32 ? kPanelRowBytes / int{sizeof(float)} : keys);
    if (problem_.pages && !is_deepseeks()) map_pages(params);
    if (is_mla()) {
      const auto* row =
          std::ranges::find(mla::kVariants, source_of(problem_), &mla::Variant::source);
      return cuda::with_variant<mla::kVariants>(
          row - mla::kVariants.data(), scores_,
          [&]<int kVariant, Scores> { mla::launch<kVariant>(params, stream); });
    }
    if (scores_ == Scores::kBiased) {
      const int heads = schedule_.tilings[kPrefills].shape.heads();
      bias_.copy(stream);
      params.bias = bias_.map({problem_.modifier.bias, heads, kWarpgroupRows / heads});
    }
    cuda::with_variant<kVariants>(
        &variant_ - kVariants.data(), scores_,
        [&]<int kVariant, Scores kScores> { launch_forward<kVariant, kScores>(params, stream); });
  }

  bool is_scaled() const { return source_of(problem_) == Source::kScaledPages; }
  bool is_deepseeks() const { return is_scaled() && is_mla(); }
  bool is_mla() const { return sm90::is_mla(problem_, variant_.shape, scores_); }

  void map_pages(ForwardParams& params) const {
    if (is_scaled()) return pages_.map_words(params, variant_.shape.dim);
    const bool is_fp8 = is_float8(problem_.k.dtype);
    const auto box_columns = [&](int tile_columns) {
      return is_fp8 && !is_mla() ? fp8_panel_columns(tile_columns)
                                 : kPanelRowBytes / size_of(problem_.k.dtype);
    };
    pages_.add_to(params, box_columns(variant_.shape.dim), box_columns(variant_.shape.dim_v),
                  /*is_swizzled=*/!is_fp8);
  }

  const Variant& variant_;
  Scores scores_;
  PageMaps pages_;
  BiasMap bias_;
};

std::unique_ptr<AttentionPlan> make_plan(const AttentionProblem& problem, const Hardware& hardware,
                                         const Context& /*context*/) {
  const Variant& variant = *find_variant(problem);
  return std::make_unique<FusedPlan>(problem, hardware, variant, choose_scores(problem, variant));
}

}  // namespace

const AttentionKernel kAttention{"fused sm90 kernel", make_plan, refuse, find_drawback};

void map_out(ForwardParams& params) {
  const View<4>& out = params.results.out;
  const int heads = params.schedule.tilings[kPrefills].shape.heads();
  // TMA drops the heads past the tensor's last, but not those of the next group.
  const bool keeps_to_group = params.problem.group() % heads == 0 || params.problem.kv_heads == 1;
  params.out_takes_tma = keeps_to_group && params.out_is_vectorized && size_of(out.dtype) == 2 &&
                         cuda::tma_can_address(out);
  if (!params.out_takes_tma) return;
  // Each warp stores its own rows.
  const TileShape box = TileShape::packing(kWarpRows, heads, kWarpRows);
  params.out = cuda::make_row_map(out, params.problem.query_shape(params.problem.dim_v),
                                  {box.heads(), box.tokens, box.tokens});
}

ForwardParams make_params(const cuda::CommonParams& common, int key_box, int value_box) {
  const AttentionProblem& problem = common.problem;
  const Schedule& schedule = common.schedule;
  const TileShape prefill = schedule.tilings[kPrefills].shape;
  const TileShape decode = schedule.tilings[kDecodes].shape;
  ForwardParams params{common};

  const auto query_map = [&](TileShape tile) {
    return cuda::make_row_map(
        problem.q, problem.query_shape(problem.dim),
        {tile.heads(), kWarpgroupRows / tile.heads(), tile.tokens, problem.allows_tf32});
  };
  params.prefill_queries = query_map(prefill);
  if (schedule.is_planned() && decode.tokens != prefill.tokens)
    params.decode_queries = query_map(decode);

  map_out(params);
  if (problem.pages) return params;

  const auto key_map = [&](const View<4>& tensor, int columns, int box_keys) {
    const cuda::RowBox box{1, box_keys, schedule.block_keys.value(), problem.allows_tf32};
    // A map cannot be empty. Without keys every box is all zeros, so any memory will do.
    return problem.batch.keys.tokens == 0
               ? cuda::make_row_map(problem.q, problem.query_shape(problem.dim), box)
               : cuda::make_row_map(tensor, problem.key_shape(columns), box);
  };
  params.keys = key_map(problem.k, problem.dim, key_box);
  params.values = key_map(problem.v, problem.dim_v, value_box);
  return params;
}

}  // namespace softfuse::sm90
