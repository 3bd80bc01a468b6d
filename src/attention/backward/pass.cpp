#include "attention/backward/pass.h"

#include "core/errors.h"

namespace softfuse::backward {

Pass::Pass(const Job& job, BackEnd& back_end) : job_(job), back_end_(back_end) {
  const AttentionProblem& problem = job.problem;
  job_.slots = {Divisor(back_end.block_rows())};
  job_.lse_unit = back_end.lse_unit();
  const int64_t slots = job_.slots.count(problem.batch.queries);
  if (slots > INT32_MAX / greater(problem.heads, 1)) {
    fail("this call has up to ", slots, " blocks of queries for each of ", problem.heads,
         " heads; the limit for their product is ", INT32_MAX);
  }
  job_.slot_count = static_cast<int>(slots);

  WorkspaceLayout& layout = memory_.layout;
  control_offset_ = layout.reserve(sizeof(Control));
  bias_offset_ = layout.reserve(bias_elements() * sizeof(int64_t));
  memory_.cleared_bytes = layout.reserve(0);
  back_end.plan(job_, memory_);
  stats_offset_ = layout.reserve(slots * problem.heads * job_.slot_rows() * sizeof(RowStats));
}

int64_t Pass::bias_elements() const {
  const auto& shape = job_.bias_shape;
  return job_.wants_bias ? int64_t{shape[0]} * shape[1] * shape[2] * shape[3] : 0;
}

Job Pass::placed_in(std::byte* workspace, const Gradients& gradients) const {
  Job job = job_;
  job.gradients = gradients;
  job.control = reinterpret_cast<Control*>(workspace + control_offset_);
  job.stats = reinterpret_cast<float*>(workspace + stats_offset_);
  job.bias_sums.data = workspace + bias_offset_;
  int64_t stride_bytes = sizeof(int64_t);
  for (int axis = 3; axis >= 0; stride_bytes *= job.bias_shape[axis--]) {
    job.bias_sums.stride_bytes[axis] = job.bias_shape[axis] > 1 ? stride_bytes : 0;
  }
  return job;
}

void Pass::prepare(const Job& job, std::byte* workspace) const {
  const Batch& batch = job.problem.batch;
  const int64_t items =
      int64_t{job.slot_count} * job.problem.heads * job.slot_rows() / PrepareRows::kRows;
  const auto words = static_cast<int64_t>(memory_.cleared_bytes / sizeof(uint64_t));
  const bool clears_first = batch.is_packed() || words > items;
  if (clears_first) back_end_.clear(workspace, memory_.cleared_bytes);
  if (batch.is_packed()) back_end_.run(CheckOffsets{job}, batch.size() + int64_t{1});
  back_end_.run(PrepareRows{job, reinterpret_cast<uint64_t*>(workspace), clears_first ? 0 : words},
                items);
}

void Pass::run_tiles(const Job& job, std::byte* workspace) const {
  if (job.wants_bias && !job.tiles_add_to_bias()) {
    back_end_.run(AddRowsToBias{job}, int64_t{job.problem.batch.query_count()} * job.problem.heads);
  }
  back_end_.run_tiles(job, workspace);
}

void Pass::clear_rest(const Job& job, bool has_tiles) const {
  const AttentionProblem& problem = job.problem;
  const Batch& batch = problem.batch;
  if (has_tiles && !batch.is_packed()) return;
  const auto clear = [&](const Offsets& offsets, const View<4>& gradient, int heads, int width) {
    back_end_.run(ClearTokens{job.control, offsets, gradient, heads, width, !has_tiles},
                  int64_t{offsets.tokens} * batch.outer_size());
  };
  clear(batch.queries, job.gradients.q, problem.heads, problem.dim);
  clear(batch.keys, job.gradients.k, problem.kv_heads, problem.dim);
  clear(batch.keys, job.gradients.v, problem.kv_heads, problem.dim_v);
}

void Pass::run(const Gradients& gradients, const Context& context) const {
  std::byte* const workspace = memory_.layout.base_in(context);
  const Job job = placed_in(workspace, gradients);
  const AttentionProblem& problem = job.problem;
  const Batch& batch = problem.batch;
  const int64_t slots = int64_t{job.slot_count} * problem.heads;
  const bool has_tiles = !problem.is_empty() && batch.size() > 0 && batch.keys.tokens > 0;

  prepare(job, workspace);
  if (has_tiles && job.bias_terms == BiasTerms::kAddedAsIntegers) {
    Job trial = job;
    trial.bias_terms = BiasTerms::kMeasured;
    run_tiles(trial, workspace);
    const size_t kept_bytes = control_offset_ + offsetof(Control, next_tickets);
    back_end_.clear(workspace + kept_bytes, memory_.cleared_bytes - kept_bytes);
  }
  if (has_tiles) run_tiles(job, workspace);
  clear_rest(job, has_tiles);
  back_end_.run(RoundBias{job}, bias_elements());
  if (gradients.sinks) {
    back_end_.run(SumSinkSlots{job}, slots);
    back_end_.run(RoundSinks{job}, problem.heads);
  }
}

}  // namespace softfuse::backward
