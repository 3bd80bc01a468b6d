#include "attention/sm90/forward.h"

#include <algorithm>
#include <utility>

#include "attention/sm90/config.h"
#include "attention/sm90/params.h"
#include "core/errors.h"
#include "cuda/device.h"
#include "cuda/tensor_map.h"
#include "math/fragment_map.h"

namespace softfuse::sm90 {
namespace {

int choose_shape(const AttentionProblem& problem) {
  if (problem.q.dtype == DType::kFloat32) {
    fail(
        "q is float32, and float32 attention is not built yet on the GPU; use bfloat16 or float16");
  }
  const auto* shape = std::ranges::find_if(kForwardShapes, [&](const ForwardShape& candidate) {
    return problem.dim <= candidate.dim && problem.dim_v <= candidate.dim_v;
  });
  if (shape == kForwardShapes.end()) {
    fail("q and v have head sizes ", problem.dim, " and ", problem.dim_v, ", and heads past ",
         kForwardShapes.back().dim, " are not built yet on the GPU");
  }
  return static_cast<int>(shape - kForwardShapes.begin());
}

std::array<int, 4> query_shape(const AttentionProblem& problem, int columns) {
  const Batch& batch = problem.batch;
  return {batch.is_packed() ? 1 : batch.size(), batch.queries.tokens, problem.heads, columns};
}

std::array<int, 4> key_shape(const AttentionProblem& problem, int columns) {
  return {query_shape(problem, columns)[0], problem.batch.keys.tokens, problem.kv_heads, columns};
}

template <size_t... kShape>
constexpr auto make_launchers(std::index_sequence<kShape...> /*shapes*/) {
  return std::array{std::array{&launch_forward<kShape, Scores::kPlain>,
                               &launch_forward<kShape, Scores::kModified>,
                               &launch_forward<kShape, Scores::kBiased>}...};
}

constexpr auto kLaunchers = make_launchers(std::make_index_sequence<kForwardShapes.size()>());

}  // namespace

ForwardPlan::ForwardPlan(const AttentionProblem& problem, Device device, int multiprocessors)
    : problem_(problem),
      device_(device),
      shape_index_(choose_shape(problem)),
      q_(problem.q, query_shape(problem, problem.dim), workspace_),
      k_(problem.k, key_shape(problem, problem.dim), workspace_),
      v_(problem.v, key_shape(problem, problem.dim_v), workspace_) {
  const ForwardShape& shape = kForwardShapes[shape_index_];
  const Batch& batch = problem.batch;
  const TileShape tile =
      TileShape::packing(shape.rows(), problem.group(), shape.rows() / shape.consumers);
  schedule_ = make_schedule(problem, {tile, shape.block_keys}, multiprocessors);

  const Band band = problem.rule.band;
  const bool tiles_differ = band.left != Band::kUnbounded || band.right != Band::kUnbounded;
  is_dynamic_ = batch.is_packed() || (tiles_differ && batch.queries.tokens > tile.tokens &&
                                      schedule_.ticket_limit > multiprocessors);
  if (is_dynamic_) header_offset_ = workspace_.reserve(sizeof(ScheduleHeader));
  if (batch.is_packed()) slots_offset_ = workspace_.reserve(schedule_.slot_limit() * sizeof(Slot));
}

Explanation ForwardPlan::explain() const {
  static constexpr const char* kScoreNames[] = {"_plain", "_modified", "_biased"};
  const ForwardShape& shape = kForwardShapes[shape_index_];
  const TileShape tile = schedule_.tiling.shape;
  std::string reason =
      text("A Hopper GPU and 16-bit heads of at most ", shape.dim, '/', shape.dim_v, ". A tile is ",
           tile.tokens, " queries of ", tile.heads(), " heads by ", shape.block_keys, " keys; ",
           schedule_.workers, " blocks take tiles ",
           is_dynamic_ ? "longest first, as they come free." : "in a fixed order.");
  for (const auto& [repack, name] :
       {std::pair{&q_, 'q'}, std::pair{&k_, 'k'}, std::pair{&v_, 'v'}}) {
    if (repack->is_needed()) {
      reason += text(' ', name,
                     " is copied first, since its rows are not contiguous and 16-byte aligned.");
    }
  }
  return {Backend::kSm90,
          text("attention_forward_", problem_.q.dtype, "_d", shape.dim, "v", shape.dim_v,
               kScoreNames[static_cast<int>(scores_of(problem_.rule))]),
          workspace_bytes(), reason};
}

void ForwardPlan::run(const AttentionResults& results, const Context& context) const {
  std::byte* const workspace = workspace_.base_in(context);
  const cuda::DeviceGuard guard(device_.index);
  const ForwardShape& shape = kForwardShapes[shape_index_];
  const TileShape tile = schedule_.tiling.shape;

  ForwardParams params{};
  params.problem = problem_;
  params.results = results;
  params.out_takes_tma =
      cuda::tma_can_address(results.out) &&
      problem_.dim_v * size_of(results.out.dtype) % cuda::kTmaAlignmentBytes == 0;
  if (params.out_takes_tma) {
    // Each warp stores its own rows.
    const TileShape box = TileShape::packing(kWarpRows, tile.heads(), kWarpRows);
    params.out = cuda::make_row_map(results.out, query_shape(problem_, problem_.dim_v),
                                    {box.heads(), box.tokens, box.tokens});
  }

  const View<4> q = q_.run(workspace, context.stream);
  params.queries = cuda::make_row_map(q, query_shape(problem_, problem_.dim),
                                      {tile.heads(), tile.tokens / shape.consumers, tile.tokens});
  const auto key_map = [&](const cuda::Repack& input, int columns) {
    const cuda::RowBox box{1, shape.block_keys, shape.block_keys};
    // A map cannot be empty. Without keys every box is all zeros, so any memory will do.
    if (problem_.batch.keys.tokens == 0)
      return cuda::make_row_map(q, query_shape(problem_, problem_.dim), box);
    return cuda::make_row_map(input.run(workspace, context.stream), key_shape(problem_, columns),
                              box);
  };
  params.keys = key_map(k_, problem_.dim);
  params.values = key_map(v_, problem_.dim_v);

  params.schedule = schedule_;
  if (is_dynamic_) {
    params.schedule.header = reinterpret_cast<ScheduleHeader*>(workspace + header_offset_);
    params.schedule.slots = reinterpret_cast<Slot*>(workspace + slots_offset_);
    prepare_schedule(params.schedule, problem_.batch, context.stream);
  }
  kLaunchers[shape_index_][static_cast<int>(scores_of(problem_.rule))](params, context.stream);
}

}  // namespace softfuse::sm90
