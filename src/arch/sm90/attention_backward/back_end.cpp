// The host's side of the fused backward kernel.
#include "arch/cuda/attention_backward/back_end.h"

#include <algorithm>

#include "arch/sm90/architecture.h"
#include "arch/sm90/attention_backward/params.h"
#include "arch/sm90/attention_backward/tile_estimate.h"
#include "arch/sm90/bias_map.h"

namespace softfuse::backward::fused {
namespace {

using cuda::Scores;

const Variant* find_variant(const AttentionProblem& problem) {
  return std::ranges::find_if(kVariants, [&](const Variant& row) {
    return problem.dim <= row.shape.dim && problem.dim_v <= row.shape.dim_v &&
           row.local_bytes.serves(cuda::scores_of(problem));
  });
}

std::string refuse(const AttentionProblem& problem) {
  if (problem.q.dtype == DType::kFloat32) return "it takes 16-bit inputs only";
  if (const Variant* variant = find_variant(problem); variant != kVariants.end())
    return sm90::refuse_clusters_of(variant->shape.cluster_size, problem);
  return text("its limit for a head dim is ", kVariants.back().shape.dim);
}

class FusedBackEnd : public GpuBackEnd {
 public:
  using GpuBackEnd::GpuBackEnd;

  int block_rows() const override { return shape().block_queries; }

  void plan(const CommonParams& params, Memory& memory) override {
    scores_ = choose_scores(params);
    const int64_t tiles =
        BlockLayout{Divisor(kTileKeys)}.count(params.chunk.keys) * problem_.kv_heads;
    schedule_ = make_split_schedule(params, Side::kKeys, kTileKeys, workers_,
                                    estimate_.count_head_splits(tiles, workers_));
    sums_ = {shape(), schedule_.splits};
    sums_.tiles_store_dq = !has_lists(scores_) && each_query_meets_one_tile();
    const size_t query_blocks = sums_.tiles_store_dq ? 0 : params.query_block_count;
    const size_t dq_tiles = query_blocks * problem_.heads * shape().dq_tiles();
    memory.reserve(sums_.tiles_added, dq_tiles);
    memory.reserve(sums_.tiles_done, size_t{1} * params.chunk.size() * schedule_.head_groups);
    memory.cleared_bytes = memory.used();
    memory.reserve(sums_.dq_accum, dq_tiles * kDqTileFloats);
    plan_tile_order(params, dq_tiles, memory);
    plan_lists(lists_, schedule_, block_rows(), workers(), kWorkStages, memory);

    const size_t columns = shape().key_columns();
    const size_t split_floats = columns * (problem_.batch.is_packed() ? 1 : params.chunk.size()) *
                                problem_.batch.keys.tokens * problem_.kv_heads;
    if (schedule_.splits > 1) memory.reserve(sums_.dkv_accum, schedule_.splits * split_floats);
    const int64_t max_terms =
        round_up<int64_t>(problem_.batch.queries.longest(), block_rows()) * schedule_.other_heads;
    if (max_terms > cuda::kMaxSummedGradients)
      memory.reserve(sums_.flushed, columns * kTileKeys * workers_ * shape().cluster_size);
    plan_operands(params, memory, cuda::RowReader::kTma);
    if (scores_ == Scores::kBiased) bias_.plan(problem_, /*aligns_end=*/true, memory);
  }

  Explanation explain() const override {
    return {.kernel = text("attention_backward_", dtype_, "_d", shape().dim, 'v', shape().dim_v,
                           cuda::suffix(scores_)),
            .reason =
                text("A Hopper GPU and 16-bit head dims of at most ", shape().dim, '/',
                     shape().dim_v, ". A tile is ", kTileKeys, " keys by ", block_rows(),
                     " queries, and each group of heads is summed in ",
                     schedule_.splits / schedule_.query_splits.value(), " parts.",
                     describe_query_splits(schedule_),
                     sums_.tiles_store_dq ? " Each query meets one tile, which stores its dQ." : "",
                     bias_.describe())};
  }

  void copy_operands() const override {
    GpuBackEnd::copy_operands();
    bias_.copy(context_.stream);
  }

  void run_tiles(const CommonParams& params) const override {
    sort_tiles(params, schedule_, lists_, context_.stream);
    Params kernel_params{{params, schedule_, sums_},
                         map_side(params, operands_of(Side::kKeys), kTileKeys),
                         map_side(params, operands_of(Side::kQueries), block_rows()),
                         {},
                         lists_,
                         count_listing_steps(),
                         problem_.mask.depends_on_keys_alone()};
    if (scores_ == Scores::kBiased)
      kernel_params.bias = bias_.map({problem_.modifier.bias, 1, block_rows()});
    cuda::with_variant<kVariants>(
        variant_ - kVariants.data(), scores_, [&]<int kVariant, Scores kScores> {
          launch_tiles<kVariant, kScores>(kernel_params, workers(), context_.stream);
        });
    launch_rounding(kernel_params, context_.stream);
  }

 private:
  Shape shape() const { return variant_->shape; }

  int workers() const { return std::min(schedule_.work_count, workers_); }

  Scores choose_scores(const CommonParams& params) const {
    const bool stages_bias =
        !params.tiles_add_to_bias() && sm90::BiasMap::serves(problem_, 2, /*aligns_end=*/true);
    return variant_->local_bytes.leanest_for(stages_bias ? Scores::kBiased
                                                         : cuda::scores_of(problem_));
  }

  bool each_query_meets_one_tile() const {
    const Batch& batch = problem_.batch;
    return !batch.is_packed() && batch.keys.tokens <= kTileKeys &&
           batch.queries.tokens - batch.keys.tokens <= problem_.mask.band.right;
  }

  // A table takes longer to search as the queries grow.
  int count_listing_steps() const {
    if (!problem_.mask.needs_lists()) return 0;
    return 4 + (problem_.mask.table_count > 0 ? 4 + problem_.batch.queries.longest() / 4096 : 0);
  }

  void plan_tile_order(const CommonParams& params, size_t dq_tiles, Memory& memory) {
    // Clearing up to 2 MiB takes less time than waiting for the first tile's share.
    constexpr size_t kFewDqTiles = 128;
    const bool is_small = dq_tiles <= kFewDqTiles && !problem_.mask.needs_lists();
    const bool is_sorted = !params.is_deterministic && plan_order(lists_, schedule_, memory);
    // Sorting has extended the cleared bytes over the dQ accumulator.
    sums_.is_cleared = is_sorted || (is_small && !params.is_deterministic);
    lists_.finds_earlier_tiles = !sums_.is_cleared;
    if (sums_.is_cleared && !is_sorted) memory.cleared_bytes = memory.used();
    if (!is_sorted) return order_tiles(params);
    schedule_.last_section = 0;
    const size_t parts = size_t{TileLists::kMaxPartsPerWorker} * workers();
    memory.reserve(lists_.parts, parts);
    memory.reserve(sums_.of_parts, parts * shape().key_columns() * kTileKeys);
  }

  void order_tiles(const CommonParams& params) {
    constexpr int64_t kShortSteps = 32;
    const int64_t steps =
        ceil_div<int64_t>(estimate_.usual_steps(), schedule_.query_splits.value()) *
        std::max(schedule_.other_heads, 1);
    const int head_groups = schedule_.head_groups * params.chunk.size();
    if (params.is_deterministic) {
      space_tiles(2, steps);
      // Every later tile may have to wait for a long one, so all head groups start theirs at once.
      if (problem_.mask.needs_lists()) schedule_.last_section = head_groups;
    } else if (estimate_.is_small_triangle() && (steps > kShortSteps || estimate_.fits_l2())) {
      schedule_.last_section = head_groups;
    } else if (steps <= kShortSteps) {
      // Only a head group's first tile is waited for. Large head dims leave a lag less room in L2.
      space_tiles(shape().dim <= 64 ? 2 : 1, steps);
    } else {
      set_tiles_per_turn(schedule_.work_count / std::max(head_groups, 1));
    }
  }

  // A tile that must add after the one before it should be fetched some steps after that one.
  void space_tiles(int64_t lag_steps, int64_t tile_steps) {
    schedule_.section = static_cast<int>(ceil_div(lag_steps * workers_, tile_steps));
    schedule_.last_section = std::max(schedule_.last_section, schedule_.section);
  }

  // Long tiles, fetched in turn from many head groups, would find nothing of each other's in L2.
  void set_tiles_per_turn(int head_group_tiles) {
    schedule_.tiles_per_turn =
        std::max({head_group_tiles / 4, std::min(head_group_tiles / 2, 4), 1});
    schedule_.last_section += ceil_div(schedule_.last_section, 2);
  }

  const Variant* variant_ = find_variant(problem_);
  int workers_ =
      problem_.count_workers(hardware_.sm_count / shape().cluster_size, shape().cluster_size);
  TileEstimate estimate_{problem_, shape()};
  Scores scores_{};
  Schedule schedule_;
  Sums sums_{};
  TileLists lists_;
  sm90::BiasMap bias_;
};

}  // namespace
}  // namespace softfuse::backward::fused

const softfuse::AttentionBackwardKernel softfuse::sm90::kAttentionBackward{
    "fused sm90 kernel", make<backward::fused::FusedBackEnd>, backward::fused::refuse};
