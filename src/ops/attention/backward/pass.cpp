#include "ops/attention/backward/pass.h"

#include <algorithm>

#include "base/errors.h"

namespace softfuse::backward {
namespace {

// Slots that no query fills may take half as much as the filled ones, or else this much. It keeps
// the workspace in proportion to the real tokens, and a chunk long enough to hide its launches.
int count_chunk_sequences(const Job& job) {
  constexpr int64_t kSpareBytes = int64_t{128} << 20;
  constexpr int kSummedColumns = 64;  // dQ is summed in whole multiples of these.
  const Batch& batch = job.problem.batch;
  const int64_t row_floats = round_up(job.problem.dim, kSummedColumns) + 3;
  const int64_t slot_bytes =
      row_floats * int64_t{sizeof(float)} * job.slot_rows() * std::max(job.problem.heads, 1);
  const int64_t filled = batch.query_count() / job.slot_rows();
  const int64_t spare = std::max(filled / 2, kSpareBytes / slot_bytes);
  if (job.slots.count(batch.queries) <= filled + spare) return batch.size();
  const int64_t each = batch.is_packed() ? 1 : job.slots.first_of(batch.queries, 1);
  const int most = static_cast<int>(std::max<int64_t>(spare / each, 1));
  return ceil_div(batch.size(), ceil_div(batch.size(), most));
}

}  // namespace

Pass::Pass(const Job& job, BackEnd& back_end) : job_(job), back_end_(back_end) {
  const AttentionProblem& problem = job.problem;
  const Batch& batch = problem.batch;
  job_.slots = {Divisor(back_end.block_rows())};
  job_.scaling = back_end.scaling();
  job_.chunk = Chunk(batch, nullptr, {0, count_chunk_sequences(job_)});
  const int64_t slots = job_.slots.count(job_.chunk.queries);
  if (slots > INT32_MAX / greater(problem.heads, 1)) {
    fail("this call has up to ", slots, " blocks of queries for each of ", problem.heads,
         " heads; the limit for their product is ", INT32_MAX);
  }
  job_.slot_count = static_cast<int>(slots);

  WorkspaceLayout& layout = memory_.layout;
  const size_t sequences = batch.size();
  regions_.control = layout.reserve(sizeof(Control));
  regions_.bias_sums = layout.reserve(bias_elements() * sizeof(int64_t));
  regions_.sink_sums = layout.reserve(problem.rule.sinks ? problem.heads * sizeof(double) : 0);
  regions_.magnitudes = layout.reserve(sequences * problem.kv_heads * sizeof(Magnitudes));
  regions_.next_tickets = layout.reserve(2 * sizeof(int));
  memory_.cleared_bytes = layout.reserve(0);
  back_end.plan(job_, memory_);
  const size_t rows = slots * problem.heads * job_.slot_rows();
  regions_.sequences = layout.reserve(batch.is_packed() ? (sequences + 1) * sizeof(Sequence) : 0);
  regions_.stats = layout.reserve(rows * sizeof(RowStats));
  regions_.references = layout.reserve(rows * sizeof(float));
}

int64_t Pass::bias_elements() const {
  const auto& shape = job_.bias_shape;
  return job_.wants_bias ? int64_t{shape[0]} * shape[1] * shape[2] * shape[3] : 0;
}

bool Pass::has_tiles() const {
  const Batch& batch = job_.problem.batch;
  return !job_.problem.is_empty() && batch.size() > 0 && batch.keys.tokens > 0;
}

// Its chunk is the whole batch.
Job Pass::placed_in(std::byte* workspace, const Gradients& gradients) const {
  const Batch& batch = job_.problem.batch;
  Job job = job_;
  const auto place = [&]<class T>(T*& pointer, size_t offset) {
    pointer = reinterpret_cast<T*>(workspace + offset);
  };
  job.gradients = gradients;
  place(job.control, regions_.control);
  place(job.sink_sums, regions_.sink_sums);
  place(job.magnitudes, regions_.magnitudes);
  place(job.next_tickets, regions_.next_tickets);
  place(job.stats, regions_.stats);
  place(job.references, regions_.references);
  if (batch.is_packed()) place(job.sequences, regions_.sequences);
  job.chunk = Chunk(batch, job.sequences, {0, batch.size()});
  place(job.bias_sums.data, regions_.bias_sums);
  int64_t stride_bytes = sizeof(int64_t);
  for (int axis = 3; axis >= 0; stride_bytes *= job.bias_shape[axis--]) {
    job.bias_sums.stride_bytes[axis] = job.bias_shape[axis] > 1 ? stride_bytes : 0;
  }
  return job;
}

void Pass::open_batch(const Job& job, std::byte* workspace) const {
  const Batch& batch = job.problem.batch;
  if (has_tiles()) back_end_.copy_operands(workspace);
  back_end_.clear(workspace, memory_.cleared_bytes);
  if (batch.is_packed()) {
    back_end_.run(CheckOffsets{job}, batch.size() + int64_t{1});
    back_end_.run(ListSequences{job}, batch.size() + int64_t{1});
  }
  if (job.scaling.is_for_float16 && has_tiles()) {
    back_end_.run(MeasureValues{job},
                  int64_t{batch.outer_size()} * batch.keys.tokens * job.problem.kv_heads);
  }
}

void Pass::clear_chunk(std::byte* workspace) const {
  back_end_.clear(workspace + regions_.next_tickets, memory_.cleared_bytes - regions_.next_tickets);
}

void Pass::run_chunk(const Job& job, std::byte* workspace) const {
  const int heads = job.problem.heads;
  const int64_t slots = int64_t{job.slot_count} * heads;
  back_end_.run(
      job.scaling.is_for_float16 ? Step(PrepareRows<true>{job}) : Step(PrepareRows<false>{job}),
      slots * job.slot_rows() / PrepareRows<false>::kRows);
  if (has_tiles() && job.wants_bias && !job.tiles_add_to_bias()) {
    back_end_.run(AddRowsToBias{job}, int64_t{job.chunk.size()} * job.chunk.queries.tokens * heads);
  }
  if (has_tiles()) back_end_.run_tiles(job, workspace);
  if (job.gradients.sinks && job.bias_terms != BiasTerms::kMeasured) {
    back_end_.run(SumSinkSlots{job}, slots);
    back_end_.run(RoundSinks{job}, heads);
  }
}

// An empty batch has one chunk too.
void Pass::run_chunks(Job job, std::byte* workspace) const {
  const Batch& batch = job.problem.batch;
  for (int first = 0;; clear_chunk(workspace)) {
    const int end = first + std::min(job_.chunk.size(), batch.size() - first);
    job.chunk = Chunk(batch, job.sequences, {first, end});
    run_chunk(job, workspace);
    if (end == batch.size()) return;
    first = end;
  }
}

void Pass::clear_rest(const Job& job) const {
  const AttentionProblem& problem = job.problem;
  if (has_tiles() && !problem.batch.is_packed()) return;
  const auto clear = [&](const Offsets& side, const View<4>& gradient, int heads, int width) {
    back_end_.run(ClearTokens{job, side, gradient, heads, width, !has_tiles()},
                  int64_t{side.tokens} * problem.batch.outer_size());
  };
  clear(job.chunk.queries, job.gradients.q, problem.heads, problem.dim);
  clear(job.chunk.keys, job.gradients.k, problem.kv_heads, problem.dim);
  clear(job.chunk.keys, job.gradients.v, problem.kv_heads, problem.dim_v);
}

void Pass::run(const View<3>& lse_residual, const Gradients& gradients,
               const Context& context) const {
  std::byte* const workspace = memory_.layout.base_in(context);
  Job job = placed_in(workspace, gradients);
  job.results.lse_residual = lse_residual;
  open_batch(job, workspace);
  if (has_tiles() && job.bias_terms == BiasTerms::kAddedAsIntegers) {
    Job trial = job;
    trial.bias_terms = BiasTerms::kMeasured;
    run_chunks(trial, workspace);
    clear_chunk(workspace);
  }
  run_chunks(job, workspace);
  clear_rest(job);
  back_end_.run(RoundBias{job}, bias_elements());
}

}  // namespace softfuse::backward
