// What the host does for a forward call on any GPU: copy awkward inputs, plan, attend, combine.
#pragma once

#include "arch/cuda/attention/params.h"
#include "arch/cuda/device.h"
#include "arch/cuda/repack.h"
#include "ops/attention/plan.h"
#include "ops/attention/schedule/layout.h"

namespace softfuse::cuda {

class ForwardPlan : public AttentionPlan {
 public:
  void run(const AttentionResults& results, const Context& context) const override {
    const DeviceGuard guard(device_.index);
    const int vector = results.out.dtype == DType::kFloat32 ? 4 : 8;
    CommonParams params{results, schedule_,
                        problem_.dim_v % vector == 0 &&
                            results.out.rows_aligned_to(vector * size_of(results.out.dtype)),
                        flushed_rows_ == shape_.workers * shape_.tile_rows, problem_};
    params.problem.q = inputs_[0].run(context.stream);
    params.problem.k = inputs_[1].run(context.stream);
    params.problem.v = inputs_[2].run(context.stream);
    if (schedule_.plan != nullptr) launch_plan(params, context.stream);
    if (schedule_.lists) launch_listing(params, context.stream);
    launch_tiles(params, context.stream);
    if (schedule_.split_row_limit > 0) launch_combine(params, context.stream);
  }

 protected:
  ForwardPlan(const AttentionProblem& problem, Device device, const KernelShape& shape,
              RowReader reader)
      : problem_(problem),
        device_(device),
        shape_(shape),
        flushed_rows_(shape.most_blocks(problem) > shape.segment_blocks ? count_rows_in_flight()
                                                                        : 0),
        schedule_(problem, shape, flushed_rows_, workspace) {
    inputs_[0].plan(problem.q, problem.query_shape(problem.dim), workspace, reader);
    inputs_[1].plan(problem.k, problem.key_shape(problem.dim), workspace, reader);
    inputs_[2].plan(problem.v, problem.key_shape(problem.dim_v), workspace, reader);
  }

  // The problem's q, k and v there are the copies, where there are any.
  virtual void launch_tiles(const CommonParams& params, void* stream) const = 0;

  // Whether both caches' rows are whole, aligned vectors of this size.
  bool pages_are_vectorized(int bytes) const {
    const int element_bytes = size_of(problem_.k.dtype);
    return problem_.k.rows_aligned_to(bytes) && problem_.dim * element_bytes % bytes == 0 &&
           problem_.v.rows_aligned_to(bytes) && problem_.dim_v * element_bytes % bytes == 0;
  }

  std::string describe(bool reads_elements) const {
    constexpr const char* kWhy = " rows are not contiguous and 16-byte aligned.";
    std::string reason = schedule_.describe(problem_);
    for (int i = 0; i < 3; ++i) {
      if (inputs_[i].is_needed())
        reason += text(' ', "qkv"[i], " is copied first, since its", kWhy);
    }
    if (!reads_elements) return reason;
    return reason + " The caches are read an element at a time, which is slow, since their" + kWhy;
  }

  int count_rows_in_flight() const {
    const int64_t rows = int64_t{problem_.batch.query_count()} * problem_.heads;
    return static_cast<int>(min(rows, int64_t{shape_.workers} * shape_.tile_rows));
  }

  const AttentionProblem& problem_;
  Device device_;
  KernelShape shape_;
  int flushed_rows_;
  ScheduleLayout schedule_;
  Repack inputs_[3];
};

}  // namespace softfuse::cuda
