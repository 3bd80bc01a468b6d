// The host's side of the backward pass on Ampere and later GPUs. Each side's tiles compute their
// own scores, so no two blocks share a sum.
#include "attention/backward/gpu/back_end.h"

#include "attention/backward/gpu/operands.h"
#include "attention/backward/sm80/params.h"

namespace softfuse::backward {
namespace sm80 {
namespace {

constexpr std::array kSides = {Side::kQueries, Side::kKeys};

int choose_shape(const AttentionProblem& problem, Side side, SharedMemory shared) {
  if (problem.q.dtype == DType::kFloat32) return kWideShape;
  const auto fits = [&](const Shape& shape) {
    return 2 * greater(problem.dim, problem.dim_v) <= shape.row_bytes &&
           shape.footprint(side).bytes(mma::kLeastStages) <= shared.block_bytes;
  };
  int index = 0;
  while (index < kWideShape && !fits(kShapes[index][static_cast<size_t>(side)])) ++index;
  return index;
}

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
        shapes_{choose_shape(problem, Side::kQueries, hardware.shared),
                choose_shape(problem, Side::kKeys, hardware.shared)},
        arithmetic_(gpu::arithmetic_of(problem)),
        is_plain_(problem.rule.is_plain() && !is_float_) {}

  int block_rows() const override { return shape(Side::kKeys).block_rows; }

  void plan(const Job& job, Memory& memory) override {
    const AttentionProblem& problem = job.problem;
    int most_workers = 0;
    for (const Side side : kSides) {
      const mma::Occupancy occupancy = mma::fit(shape(side).footprint(side), hardware_.shared);
      const int workers = hardware_.multiprocessors * occupancy.blocks;
      const Schedule schedule = make_schedule(problem, side, shape(side).rows(), workers);
      plans_[static_cast<size_t>(side)] = {schedule, lesser(workers, schedule.tickets),
                                           occupancy.stages};
      most_workers = greater(most_workers, lesser(workers, schedule.tickets));
    }
    const int64_t most_terms = greater<int64_t>(
        problem.batch.keys.longest(),
        round_up<int64_t>(problem.batch.queries.longest(), block_rows()) * problem.group());
    constexpr size_t kWorkerBytes = sizeof(float) * kAsideFloats * 256;
    aside_offset_ = memory.layout.reserve(
        most_terms > gpu::kMostSummedGradients ? most_workers * kWorkerBytes : 0);
    operands_.emplace(job, memory.layout, cuda::RowReader::kThreads);
  }

  Explanation explain() const override {
    const Shape& keys = shape(Side::kKeys);
    return {Backend::kSm80,
            text("attention_backward_sm80_", name(arithmetic_), '_',
                 keys.is_wide() ? "wide" : text('d', keys.row_bytes / 2),
                 is_plain_ ? "_plain" : "_modified"),
            0,
            text("A GPU with mma.sync. Tiles of ", shape(Side::kQueries).rows(),
                 " queries and then of ", keys.rows(), " keys compute their own scores.")};
  }

  void run_tiles(const Job& job, std::byte* workspace) const override {
    static constexpr std::array kLaunchers = {launchers_for<0>(), launchers_for<1>(),
                                              launchers_for<2>(), launchers_for<kWideShape>()};
    Operands operands = operands_.value();
    operands.copy_awkward(workspace, stream_);
    for (const auto& [schedule, workers, stages] : plans_) {
      const Side other = schedule.side == Side::kKeys ? Side::kQueries : Side::kKeys;
      const Params params{job,
                          schedule,
                          {operands.view(schedule.side, 0), operands.view(schedule.side, 1)},
                          {operands.view(other, 0), operands.view(other, 1)},
                          stages,
                          reinterpret_cast<float*>(workspace + aside_offset_)};
      kLaunchers[shapes_[static_cast<size_t>(schedule.side)]][is_plain_ ? 0 : 1](params, workers,
                                                                                 stream_);
    }
  }

 private:
  struct SidePlan {
    Schedule schedule;
    int workers = 0;
    int stages = 0;
  };

  const Shape& shape(Side side) const {
    const auto index = static_cast<size_t>(side);
    return kShapes[shapes_[index]][index];
  }

  Hardware hardware_;
  std::array<int, 2> shapes_;
  Arithmetic arithmetic_;
  bool is_plain_;
  std::array<SidePlan, 2> plans_;
  size_t aside_offset_ = 0;
  std::optional<Operands> operands_;
};

}  // namespace
}  // namespace sm80

std::unique_ptr<BackEnd> make_sm80_back_end(const AttentionProblem& problem, Device device,
                                            const Hardware& hardware, void* stream) {
  return std::make_unique<sm80::Sm80BackEnd>(problem, device, hardware, stream);
}

}  // namespace softfuse::backward
