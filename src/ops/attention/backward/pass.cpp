#include "ops/attention/backward/pass.h"

#include <algorithm>

#include "base/errors.h"

namespace softfuse::backward {
namespace {

// Unfilled query blocks may take half as much as the filled ones, or else this much. It keeps the
// workspace in proportion to the real tokens, and a chunk long enough to hide its launches.
int count_chunk_sequences(const CommonParams& params) {
  constexpr int64_t kSpareBytes = int64_t{128} << 20;
  constexpr int kSummedColumns = 64;  // dQ is summed in whole multiples of these.
  const Batch& batch = params.problem.batch;
  const int64_t row_floats = round_up(params.problem.dim, kSummedColumns) + 3;
  const int64_t query_block_bytes = row_floats * int64_t{sizeof(float)} *
                                    params.query_block_rows() * std::max(params.problem.heads, 1);
  const int64_t filled = batch.query_count() / params.query_block_rows();
  const int64_t spare = std::max(filled / 2, kSpareBytes / query_block_bytes);
  if (params.query_blocks.count(batch.queries) <= filled + spare) return batch.size();
  const int64_t each = batch.is_packed() ? 1 : params.query_blocks.first_of(batch.queries, 1);
  const int most = static_cast<int>(std::max<int64_t>(spare / each, 1));
  return ceil_div(batch.size(), ceil_div(batch.size(), most));
}

}  // namespace

Pass::Pass(const CommonParams& params, BackEnd& back_end) : params_(params), back_end_(back_end) {
  const AttentionProblem& problem = params.problem;
  const Batch& batch = problem.batch;
  params_.query_blocks = {Divisor(back_end.block_rows())};
  params_.scaling = back_end.scaling();
  params_.chunk = Chunk(batch, nullptr, {0, count_chunk_sequences(params_)});
  const int64_t query_blocks = params_.query_blocks.count(params_.chunk.queries);
  if (query_blocks > INT32_MAX / max(problem.heads, 1)) {
    fail("this call has up to ", query_blocks, " blocks of queries for each of ", problem.heads,
         " heads; the limit for their product is ", INT32_MAX);
  }
  params_.query_block_count = static_cast<int>(query_blocks);

  WorkspaceLayout& layout = memory_.layout;
  const size_t sequences = batch.size();
  regions_.control = layout.reserve(sizeof(Control));
  regions_.bias_sums = layout.reserve(bias_elements() * sizeof(int64_t));
  regions_.sink_sums = layout.reserve(problem.sinks ? problem.heads * sizeof(double) : 0);
  regions_.magnitudes = layout.reserve(sequences * problem.kv_heads * sizeof(Magnitudes));
  regions_.work_counters = layout.reserve(2 * sizeof(int));
  memory_.cleared_bytes = layout.reserve(0);
  back_end.plan(params_, memory_);
  const size_t rows = query_blocks * problem.heads * params_.query_block_rows();
  regions_.sequences = layout.reserve(batch.is_packed() ? (sequences + 1) * sizeof(Sequence) : 0);
  regions_.stats = layout.reserve(rows * sizeof(RowStats));
  regions_.references = layout.reserve(rows * sizeof(float));
}

int64_t Pass::bias_elements() const {
  const auto& shape = params_.bias_shape;
  return params_.wants_bias ? int64_t{shape[0]} * shape[1] * shape[2] * shape[3] : 0;
}

bool Pass::has_tiles() const {
  const Batch& batch = params_.problem.batch;
  return !params_.problem.is_empty() && batch.size() > 0 && batch.keys.tokens > 0;
}

// Its chunk is the whole batch.
CommonParams Pass::placed_in(std::byte* workspace, const Gradients& gradients) const {
  const Batch& batch = params_.problem.batch;
  CommonParams params = params_;
  const auto place = [&]<class T>(T*& pointer, size_t offset) {
    pointer = reinterpret_cast<T*>(workspace + offset);
  };
  params.gradients = gradients;
  place(params.control, regions_.control);
  place(params.sink_sums, regions_.sink_sums);
  place(params.magnitudes, regions_.magnitudes);
  place(params.work_counters, regions_.work_counters);
  place(params.stats, regions_.stats);
  place(params.references, regions_.references);
  if (batch.is_packed()) place(params.sequences, regions_.sequences);
  params.chunk = Chunk(batch, params.sequences, {0, batch.size()});
  place(params.bias_sums.data, regions_.bias_sums);
  int64_t stride_bytes = sizeof(int64_t);
  for (int axis = 3; axis >= 0; stride_bytes *= params.bias_shape[axis--]) {
    params.bias_sums.stride_bytes[axis] = params.bias_shape[axis] > 1 ? stride_bytes : 0;
  }
  return params;
}

void Pass::open_batch(const CommonParams& params, std::byte* workspace) const {
  const Batch& batch = params.problem.batch;
  if (has_tiles()) back_end_.copy_operands(workspace);
  back_end_.clear(workspace, memory_.cleared_bytes);
  if (batch.is_packed()) {
    back_end_.run(CheckOffsets{params}, batch.size() + int64_t{1});
    back_end_.run(ListSequences{params}, batch.size() + int64_t{1});
  }
  if (params.scaling.is_for_float16 && has_tiles()) {
    back_end_.run(MeasureValues{params},
                  int64_t{batch.outer_size()} * batch.keys.tokens * params.problem.kv_heads);
  }
}

void Pass::clear_chunk(std::byte* workspace) const {
  back_end_.clear(workspace + regions_.work_counters,
                  memory_.cleared_bytes - regions_.work_counters);
}

void Pass::run_chunk(const CommonParams& params, std::byte* workspace) const {
  const int heads = params.problem.heads;
  const int64_t query_blocks = int64_t{params.query_block_count} * heads;
  back_end_.run(params.scaling.is_for_float16 ? AuxKernel(PrepareRows<true>{params})
                                              : AuxKernel(PrepareRows<false>{params}),
                query_blocks * params.query_block_rows() / PrepareRows<false>::kRows);
  if (has_tiles() && params.wants_bias && !params.tiles_add_to_bias()) {
    back_end_.run(AddRowsToBias{params},
                  int64_t{params.chunk.size()} * params.chunk.queries.tokens * heads);
  }
  if (has_tiles()) back_end_.run_tiles(params, workspace);
  if (params.gradients.sinks && params.bias_terms != BiasTerms::kMeasured) {
    back_end_.run(SumSinkQueryBlocks{params}, query_blocks);
    back_end_.run(RoundSinks{params}, heads);
  }
}

// An empty batch has one chunk too.
void Pass::run_chunks(CommonParams params, std::byte* workspace) const {
  const Batch& batch = params.problem.batch;
  for (int first = 0;; clear_chunk(workspace)) {
    const int end = first + std::min(params_.chunk.size(), batch.size() - first);
    params.chunk = Chunk(batch, params.sequences, {first, end});
    run_chunk(params, workspace);
    if (end == batch.size()) return;
    first = end;
  }
}

void Pass::clear_rest(const CommonParams& params) const {
  const AttentionProblem& problem = params.problem;
  if (has_tiles() && !problem.batch.is_packed()) return;
  const auto clear = [&](const Offsets& side, const View<4>& gradient, int heads, int width) {
    back_end_.run(ClearTokens{params, side, gradient, heads, width, !has_tiles()},
                  int64_t{side.tokens} * problem.batch.outer_size());
  };
  clear(params.chunk.queries, params.gradients.q, problem.heads, problem.dim);
  clear(params.chunk.keys, params.gradients.k, problem.kv_heads, problem.dim);
  clear(params.chunk.keys, params.gradients.v, problem.kv_heads, problem.dim_v);
}

void Pass::run(const View<3>& lse_residual, const Gradients& gradients,
               const Context& context) const {
  std::byte* const workspace = memory_.layout.base_in(context);
  CommonParams params = placed_in(workspace, gradients);
  params.results.lse_residual = lse_residual;
  open_batch(params, workspace);
  if (has_tiles() && params.bias_terms == BiasTerms::kAddedAsIntegers) {
    CommonParams trial = params;
    trial.bias_terms = BiasTerms::kMeasured;
    run_chunks(trial, workspace);
    clear_chunk(workspace);
  }
  run_chunks(params, workspace);
  clear_rest(params);
  back_end_.run(RoundBias{params}, bias_elements());
}

}  // namespace softfuse::backward
