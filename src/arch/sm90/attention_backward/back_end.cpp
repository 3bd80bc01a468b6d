// The host's side of the fused backward kernel.
#include "arch/cuda/attention_backward/back_end.h"

#include <algorithm>

#include "arch/sm90/architecture.h"
#include "arch/sm90/attention_backward/params.h"
#include "arch/sm90/bias_map.h"
#include "arch/sm90/serves.h"
#include "ops/attention/backward/query_splits.h"

namespace softfuse::backward::fused {
namespace {

using cuda::Scores;

const Variant* find_variant(const AttentionProblem& problem) {
  return std::ranges::find_if(kVariants, [&](const Variant& row) {
    return problem.dim <= row.shape.dim && problem.dim_v <= row.shape.dim_v &&
           sm90::serves(row, cuda::scores_of(problem));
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
    schedule_ =
        make_split_schedule(params, Side::kKeys, kTileKeys, workers_, count_head_splits(params));
    const size_t dq_tiles =
        size_t{1} * problem_.heads * params.query_block_count * shape().dq_tiles();
    sums_ = {shape(), schedule_.splits};
    memory.reserve(sums_.tiles_added, dq_tiles);
    memory.reserve(sums_.tiles_done, size_t{1} * params.chunk.size() * schedule_.head_groups);
    memory.cleared_bytes = memory.used();
    memory.reserve(sums_.dq_accum, dq_tiles * kDqTileFloats);
    plan_tile_order(params, memory);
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
    const Shape& limits = variant_->shape;
    return {.kernel = text("attention_backward_", dtype_, "_d", limits.dim, 'v', limits.dim_v,
                           cuda::suffix(scores_)),
            .reason = text("A Hopper GPU and 16-bit head dims of at most ", limits.dim, '/',
                           limits.dim_v, ". A tile is ", kTileKeys, " keys by ", block_rows(),
                           " queries, and each group of heads is summed in ",
                           schedule_.splits / schedule_.query_splits.value(), " parts.",
                           describe_query_splits(schedule_), bias_.describe())};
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
          if constexpr (sm90::serves(kVariants[kVariant], kScores))
            launch_tiles<kVariant, kScores>(kernel_params, workers(), context_.stream);
        });
    launch_rounding(kernel_params, context_.stream);
  }

 private:
  Shape shape() const { return variant_->shape.padded(); }

  int workers() const { return std::min(schedule_.work_count, workers_); }

  Scores choose_scores(const CommonParams& params) const {
    const bool stages_bias =
        !params.tiles_add_to_bias() && sm90::BiasMap::serves(problem_, 2, /*aligns_end=*/true);
    return variant_->local_bytes.leanest_for(stages_bias ? Scores::kBiased
                                                         : cuda::scores_of(problem_));
  }

  // A table takes longer to search as the queries grow.
  int count_listing_steps() const {
    if (!problem_.mask.needs_lists()) return 0;
    return 4 + (problem_.mask.table_count > 0 ? 4 + problem_.batch.queries.longest() / 4096 : 0);
  }

  void plan_tile_order(const CommonParams& params, Memory& memory) {
    // Sorting extends the cleared bytes over the dQ accumulator.
    sums_.is_cleared = !params.is_deterministic && plan_order(lists_, schedule_, memory);
    lists_.finds_earlier_tiles = !sums_.is_cleared;
    if (!sums_.is_cleared) return order_tiles(params);
    schedule_.last_section = 0;
    const size_t parts = size_t{TileLists::kMaxPartsPerWorker} * workers();
    memory.reserve(lists_.parts, parts);
    memory.reserve(sums_.of_parts, parts * shape().key_columns() * kTileKeys);
  }

  int usual_queries() const {
    return problem_.batch.query_count() / std::max(problem_.batch.size(), 1);
  }

  // Of a usual tile, for one head.
  int64_t count_steps() const {
    const Band band = problem_.mask.band;
    const int queries = usual_queries();
    const auto reach = [&](int side) { return std::min(side, queries / 2); };
    return ceil_div<int64_t>(int64_t{reach(band.left)} + reach(band.right) + 1, block_rows());
  }

  // Whether the tiles have all lengths, and L2 keeps most of their blocks in any order.
  bool is_small_triangle() const {
    constexpr int64_t kMaxBytes = int64_t{96} << 20;
    // A section does not reach across packed sequences.
    if (problem_.batch.is_packed() && problem_.batch.size() > 1) return false;
    const Band band = problem_.mask.band;
    const int queries = usual_queries();
    const int64_t row_bytes =
        shape().dim * size_of(DType::kFloat32) + shape().key_columns() * size_of(dtype_);
    return (band.left >= queries) != (band.right >= queries) &&
           int64_t{problem_.batch.query_count()} * problem_.heads <= kMaxBytes / row_bytes;
  }

  // A tile sums its whole GQA group on chip, unless that leaves too few tiles, or such long ones
  // that L2 loses a block between one tile's visit and the next's.
  int count_head_splits(const CommonParams& params) const {
    constexpr int64_t kMaxSteps = 512;
    // Taken longest first, about two tiles for each worker come out even.
    const int min_tiles = is_small_triangle() ? workers_ * 9 / 5 : workers_ * 3;
    const int64_t tiles =
        BlockLayout{Divisor(kTileKeys)}.count(params.chunk.keys) * problem_.kv_heads;
    const int group = problem_.group();
    // Spans and functions mostly keep the keys near a query, where a model's own blocks lie
    // anywhere.
    const Mask& mask = problem_.mask;
    const bool is_local = mask.needs_lists() &&
                          (mask.table_count == 0 || mask.tables[0].states.dtype != DType::kBool);
    // Such a tile visits only some of its blocks.
    const int64_t steps = mask.needs_lists() ? count_steps() * 3 / 4 : count_steps();
    const auto serves = [&](int splits) {
      return group % splits == 0 && tiles * splits >= min_tiles &&
             (is_local || steps * (group / splits) <= kMaxSteps);
    };
    // Each split has float32 sums for every key. They may take about as much room as dQ's.
    constexpr int64_t kSpareRows = 1 << 18;
    const Batch& batch = problem_.batch;
    const int64_t key_rows = int64_t{batch.outer_size()} * batch.keys.tokens * problem_.kv_heads;
    const int64_t room = std::max(int64_t{batch.query_count()} * problem_.heads, kSpareRows);

    int splits = 1;
    for (int more = 2; !serves(splits) && more <= group && key_rows <= room / more; ++more) {
      if (group % more == 0) splits = more;
    }
    return splits;
  }

  void order_tiles(const CommonParams& params) {
    constexpr int64_t kShortSteps = 32;
    const int64_t steps = ceil_div<int64_t>(count_steps(), schedule_.query_splits.value()) *
                          std::max(schedule_.other_heads, 1);
    const int head_groups = schedule_.head_groups * params.chunk.size();
    if (params.is_deterministic) {
      space_tiles(2, steps);
      // Every later tile may have to wait for a long one, so all head groups start theirs at once.
      if (problem_.mask.needs_lists()) schedule_.last_section = head_groups;
    } else if (is_small_triangle()) {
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
