// The host's side of attention on Ampere and later GPUs.
#include <algorithm>

#include "arch/cuda/attention/forward.h"
#include "arch/sm80/architecture.h"
#include "arch/sm80/attention/params.h"
#include "arch/sm80/tile/occupancy.h"
#include "base/rows.h"

namespace softfuse::sm80 {
namespace {

// The wide ones fit any problem.
const Variant* find_variant(const AttentionProblem& problem) {
  const int64_t rows = int64_t{problem.batch.query_count()} * problem.group();
  return std::ranges::find_if(kVariants, [&](const Variant& row) {
    const ForwardShape& shape = row.shape;
    if ((row.use != Use::kTensor) != static_cast<bool>(problem.pages)) return false;
    if ((row.use == Use::kScaledPages) != (source_of(problem) == Source::kScaledPages))
      return false;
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

KernelShape kernel_shape_of(const AttentionProblem& problem, const ForwardShape& shape,
                            int workers) {
  constexpr int kMaxTileHeads = 64;
  const int part_columns = shape.value_bytes / size_of(problem.q.dtype);
  const int parts = ceil_div(problem.dim_v, part_columns);
  return {.workers = workers,
          .tile_rows = shape.rows(),
          .max_tile_heads = min(kMaxTileHeads, shape.rows()),
          .block_keys = shape.block_keys,
          .partial_columns = parts * part_columns,
          .partial_parts = parts,
          .segment_blocks = shape.segment_blocks(),
          .tiles_in_hand = 1};
}

// As `ScaledGather` needs them. A scale that lies after each row leaves those at multiples of 4.
bool scaled_pages_are_vectorized(const AttentionProblem& problem) {
  const ScaledRows& keys = problem.scaled_keys;
  return problem.k.rows_aligned_to(4) && problem.v.rows_aligned_to(4) &&
         (problem.dim | problem.dim_v) % kVecWidth == 0 &&
         (keys.fp8_columns == problem.dim || keys.rope.rows_aligned_to(16));
}

class ForwardPlan : public cuda::ForwardPlan {
 public:
  ForwardPlan(const AttentionProblem& problem, const Hardware& hardware, const Variant* variant,
              Scores scores, mma::Occupancy occupancy)
      : cuda::ForwardPlan(
            problem, hardware.device,
            kernel_shape_of(problem, variant->shape.for_scores(scores),
                            problem.count_workers(hardware.sm_count * occupancy.ctas)),
            cuda::RowReader::kThreads),
        variant_(variant),
        occupancy_(occupancy),
        scores_(scores),
        is_vectorized_(variant->use == Use::kScaledPages
                           ? scaled_pages_are_vectorized(problem)
                           : pages_are_vectorized(kVecWidth * size_of(problem.k.dtype))) {}

  Explanation explain() const override {
    const ForwardShape& shape = variant_->shape;
    std::string reason =
        text("A GPU with ", mma::kInstruction, ", whose shared memory holds ", occupancy_.ctas,
             " x ", occupancy_.stages, " stages. ", describe(problem_.pages && !is_vectorized_));
    if (shape_.partial_parts > 1) {
      reason += text(" Scores are computed ", shape_.partial_parts,
                     " times, once for each part of the values' columns.");
    }
    const std::string heads =
        shape.is_wide() ? "wide" : text('d', shape.key_bytes / 2, 'v', shape.value_bytes / 2);
    const char* family = variant_->use == Use::kScaledPages ? "paged_scaled_" : "paged_";
    return {.kernel = text(problem_.pages ? family : "attention_forward_", mma::kBackend, '_',
                           name(cuda::arithmetic_of(problem_)), '_', heads, cuda::suffix(scores_)),
            .reason = reason};
  }

 private:
  void launch_tiles(const cuda::CommonParams& params, void* stream) const override {
    const auto launch = [&]<int kVariant, Scores kScores> {
      launch_forward<kVariant, kScores>({params, occupancy_.stages, is_vectorized_}, stream);
    };
    cuda::with_variant<kVariants>(variant_ - kVariants.data(), scores_, launch);
  }

  const Variant* variant_;
  mma::Occupancy occupancy_;
  Scores scores_;
  bool is_vectorized_;
};

// Only the kernels with modifiers read FP8 pages.
Scores needed_scores(const AttentionProblem& problem) {
  const Scores scores = cuda::scores_of(problem);
  if (!is_float8(problem.k.dtype) || has_modifier(scores)) return scores;
  return scores == Scores::kPlain ? Scores::kModified : Scores::kGeneral;
}

std::unique_ptr<AttentionPlan> make_plan(const AttentionProblem& problem, const Hardware& hardware,
                                         const Context& /*context*/) {
  const Variant* variant = find_variant(problem);
  const Scores scores = variant->local_bytes.leanest_for(needed_scores(problem));
  return std::make_unique<ForwardPlan>(
      problem, hardware, variant, scores,
      mma::fit(variant->shape.for_scores(scores).footprint(), hardware.shared));
}

}  // namespace

const AttentionKernel kAttention{mma::kKernel, make_plan};

}  // namespace softfuse::sm80
