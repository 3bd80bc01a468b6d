// The host's side of the backward pass on Ampere and later GPUs.
#include "arch/cuda/attention_backward/back_end.h"

#include <vector>

#include "arch/sm80/architecture.h"
#include "arch/sm80/attention_backward/params.h"
#include "arch/sm80/tile/occupancy.h"
#include "ops/attention/backward/query_splits.h"

namespace softfuse::backward::sm80 {
namespace {

class Sm80BackEnd : public GpuBackEnd {
 public:
  using GpuBackEnd::GpuBackEnd;

  int block_rows() const override { return shape_of(key_shape_, GradientSet::kKeys).block_rows; }

  void plan(const CommonParams& params, Memory& memory) override {
    if (!params.is_deterministic && fits(key_shape_, GradientSet::kBoth)) {
      add_launch(params, key_shape_, GradientSet::kBoth);
      const size_t rows = size_t{1} * problem_.heads * params.query_block_count * block_rows();
      memory.reserve(dq_accum_, rows * summed_columns());
      memory.cleared_bytes = memory.used();
    } else {
      add_launch(params, choose_shape(GradientSet::kQueries), GradientSet::kQueries);
      add_launch(params, key_shape_, GradientSet::kKeys);
    }
    plan_order(launches_.back().lists, launches_.back().schedule, memory);
    int64_t max_terms = 0;
    for (Launch& launch : launches_) {
      const Shape shape = shape_of(launch.shape, launch.gradient_set);
      const Side side = launch.schedule.side;
      plan_lists(launch.lists, launch.schedule, shape.block_rows, launch.workers, 1, memory);
      max_terms =
          max(max_terms, int64_t{most_blocks(problem_, side, shape.rows(), shape.block_rows)} *
                             shape.block_rows * (side == Side::kKeys ? problem_.group() : 1));
    }
    const size_t workers = max(launches_.front().workers, launches_.back().workers);
    if (max_terms > cuda::kMaxSummedGradients)
      memory.reserve(flushed_, workers * kFlushFloats * kMaxSummingThreads);
    plan_operands(params, memory, cuda::RowReader::kThreads);
  }

  int splits_to_add() const override { return launches_.back().schedule.splits; }

  Explanation explain() const override {
    const Shape keys = shape_of(key_shape_, launches_.back().gradient_set);
    return {
        .kernel = text("attention_backward_", mma::kBackend, '_', name(arithmetic_), '_',
                       keys.is_wide() ? "wide" : text('d', keys.row_bytes / 2),
                       cuda::suffix(scores_for(key_shape_))),
        .reason = text("A GPU with ", mma::kInstruction, ". A tile is ", keys.rows(), " keys by ",
                       block_rows(), " queries, ",
                       launches_.size() == 1 ? "and adds to dQ." : "and dQ has tiles of its own.",
                       describe_query_splits(launches_.back().schedule))};
  }

  void run_tiles(const CommonParams& params) const override {
    for (const auto& [shape, gradient_set, schedule, workers, stages, lists] : launches_) {
      sort_tiles(params, schedule, lists, context_.stream);
      const cuda::Repack* own = operands_of(schedule.side);
      const cuda::Repack* other = operands_of(opposite(schedule.side));
      const Params kernel_params{params,
                                 gradient_set,
                                 schedule,
                                 lists,
                                 {own[0].view, own[1].view},
                                 {other[0].view, other[1].view},
                                 stages,
                                 flushed_,
                                 dq_accum_};
      const auto launch = [&, ctas = workers]<int kVariant, cuda::Scores kScores> {
        launch_tiles<kVariant, kScores>(kernel_params, ctas, context_.stream);
      };
      cuda::with_variant<kVariants>(shape, scores_for(shape), launch);
      if (gradient_set == GradientSet::kBoth)
        launch_rounding(kernel_params, summed_columns(), context_.stream);
    }
  }

 private:
  struct Launch {
    int shape;
    GradientSet gradient_set;
    Schedule schedule;
    int workers;
    int stages;
    TileLists lists{};
  };

  cuda::Scores scores_for(int shape) const {
    return kVariants[shape].local_bytes.leanest_for(
        dtype_ == DType::kFloat32 ? cuda::Scores::kGeneral : cuda::scores_of(problem_));
  }

  Shape shape_of(int index, GradientSet gradient_set) const {
    return sm80::shape_of(index, gradient_set, scores_for(index));
  }

  int summed_columns() const { return shape_of(key_shape_, GradientSet::kBoth).row_bytes / 2; }

  bool fits(int index, GradientSet gradient_set) const {
    const Shape shape = shape_of(index, gradient_set);
    return has_kernel(index, gradient_set) && dtype_ != DType::kFloat32 &&
           row_bytes_ <= shape.row_bytes &&
           shape.footprint(gradient_set).least_bytes() <= hardware_.shared.cta_bytes;
  }

  int choose_shape(GradientSet gradient_set) const {
    int index = 0;
    while (index < kWideVariant && !fits(index, gradient_set)) ++index;
    return index;
  }

  void add_launch(const CommonParams& params, int index, GradientSet gradient_set) {
    const Shape shape = shape_of(index, gradient_set);
    const mma::Occupancy occupancy = mma::fit(shape.footprint(gradient_set), hardware_.shared);
    const int workers = problem_.count_workers(hardware_.sm_count * occupancy.ctas);
    const Schedule schedule =
        make_split_schedule(params, side_of(gradient_set), shape.rows(), workers);
    launches_.push_back(
        {index, gradient_set, schedule, min(workers, schedule.work_count), occupancy.stages});
  }

  int row_bytes_ = 2 * max(problem_.dim, problem_.dim_v);
  Arithmetic arithmetic_ = cuda::arithmetic_of(problem_);

  int key_shape_ = choose_shape(GradientSet::kKeys);
  std::vector<Launch> launches_;
  float* dq_accum_ = nullptr;
  float* flushed_ = nullptr;
};

}  // namespace
}  // namespace softfuse::backward::sm80

const softfuse::AttentionBackwardKernel softfuse::sm80::kAttentionBackward{
    mma::kKernel, make<backward::sm80::Sm80BackEnd>};
