// The host's side of the backward pass on Ampere and later GPUs.
#include "arch/cuda/attention_backward/back_end.h"

#include <vector>

#include "arch/sm80/attention_backward/params.h"

namespace softfuse::backward {
namespace sm80 {
namespace {

template <int kShape>
constexpr std::array<void (*)(const Params&, int, void*), 2> launchers_for() {
  return {&launch_tiles<kShape, gpu::Scores::kPlain>, &launch_tiles<kShape, gpu::Scores::kBiased>};
}

class Sm80BackEnd : public GpuBackEnd {
 public:
  Sm80BackEnd(const AttentionProblem& problem, Device device, const Hardware& hardware,
              void* stream)
      : GpuBackEnd(problem, device, stream),
        hardware_(hardware),
        row_bytes_(2 * greater(problem.dim, problem.dim_v)),
        arithmetic_(gpu::arithmetic_of(problem)),
        is_plain_(problem.rule.is_plain() && dtype_ != DType::kFloat32),
        key_shape_(choose_shape(Duty::kKeys)) {}

  int block_rows() const override { return shape_of(key_shape_, Duty::kKeys).block_rows; }

  void plan(const Job& job, Memory& memory) override {
    const AttentionProblem& problem = job.problem;
    if (!job.is_deterministic && key_shape_ != kWideShape && fits(key_shape_, Duty::kBoth)) {
      add_launch(job, key_shape_, Duty::kBoth);
      const size_t rows = size_t{1} * problem.heads * job.slot_count * block_rows();
      query_sums_offset_ = memory.layout.reserve(rows * summed_columns() * sizeof(float));
      memory.cleared_bytes = memory.layout.reserve(0);
    } else {
      add_launch(job, choose_shape(Duty::kQueries), Duty::kQueries);
      add_launch(job, key_shape_, Duty::kKeys);
    }
    const auto most_terms = greater<int64_t>(
        problem.batch.keys.longest(),
        round_up<int64_t>(problem.batch.queries.longest(), block_rows()) * problem.group());
    constexpr size_t kWorkerBytes = sizeof(float) * kAsideFloats * kMostSummingThreads;
    const int workers = greater(launches_.front().workers, launches_.back().workers);
    aside_offset_ =
        memory.layout.reserve(most_terms > gpu::kMostSummedGradients ? workers * kWorkerBytes : 0);
    operands_.emplace(job, memory.layout, cuda::RowReader::kThreads);
  }

  Explanation explain() const override {
    const Shape& keys = shape_of(key_shape_, launches_.back().duty);
    return {Backend::kSm80,
            text("attention_backward_sm80_", name(arithmetic_), '_',
                 keys.is_wide() ? "wide" : text('d', keys.row_bytes / 2),
                 is_plain_ ? "_plain" : "_modified"),
            0,
            text("A GPU with mma.sync. A tile is ", keys.rows(), " keys by ", block_rows(),
                 " queries, ",
                 launches_.size() == 1 ? "and adds to the queries' gradient."
                                       : "and the queries have tiles of their own.")};
  }

  void run_tiles(const Job& job, std::byte* workspace) const override {
    static constexpr std::array kLaunchers = {launchers_for<0>(), launchers_for<1>(),
                                              launchers_for<2>(), launchers_for<kWideShape>()};
    const auto view = [&](Side side, int operand) {
      return operands_.value().view(workspace, side, operand);
    };
    for (const auto& [shape, duty, schedule, workers, stages] : launches_) {
      const Side other = opposite(schedule.side);
      const Params params{job,
                          duty,
                          schedule,
                          {view(schedule.side, 0), view(schedule.side, 1)},
                          {view(other, 0), view(other, 1)},
                          stages,
                          reinterpret_cast<float*>(workspace + aside_offset_),
                          reinterpret_cast<float*>(workspace + query_sums_offset_)};
      kLaunchers[shape][is_plain_ ? 0 : 1](params, workers, stream_);
      if (duty == Duty::kBoth) launch_rounding(params, summed_columns(), stream_);
    }
  }

 private:
  struct Launch {
    int shape;
    Duty duty;
    Schedule schedule;
    int workers;
    int stages;
  };

  int summed_columns() const { return shape_of(key_shape_, Duty::kBoth).row_bytes / 2; }

  bool fits(int index, Duty duty) const {
    const Shape& shape = shape_of(index, duty);
    return dtype_ != DType::kFloat32 && row_bytes_ <= shape.row_bytes &&
           shape.footprint(duty).bytes(mma::kLeastStages) <= hardware_.shared.block_bytes;
  }

  int choose_shape(Duty duty) const {
    int index = 0;
    while (index < kWideShape && !fits(index, duty)) ++index;
    return index;
  }

  void add_launch(const Job& job, int index, Duty duty) {
    const Shape& shape = shape_of(index, duty);
    const mma::Occupancy occupancy = mma::fit(shape.footprint(duty), hardware_.shared);
    const int workers = hardware_.multiprocessors * occupancy.blocks;
    const Schedule schedule = make_schedule(job, side_of(duty), shape.rows(), workers);
    launches_.push_back(
        {index, duty, schedule, lesser(workers, schedule.tickets), occupancy.stages});
  }

  Hardware hardware_;
  int row_bytes_;
  Arithmetic arithmetic_;
  bool is_plain_;
  int key_shape_;
  std::vector<Launch> launches_;
  size_t query_sums_offset_ = 0;
  size_t aside_offset_ = 0;
};

}  // namespace
}  // namespace sm80

std::unique_ptr<BackEnd> make_sm80_back_end(const AttentionProblem& problem, Device device,
                                            const Hardware& hardware, void* stream) {
  return std::make_unique<sm80::Sm80BackEnd>(problem, device, hardware, stream);
}

}  // namespace softfuse::backward
