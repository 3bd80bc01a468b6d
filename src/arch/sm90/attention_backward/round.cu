// Turns the fused kernel's float32 accumulators into gradients, while that kernel still runs.
// Memory has little else to do then. CTAs start on whichever SMs it leaves, and each waits for just
// the head groups that add to its rows.
#include "arch/cuda/attention_backward/store.cuh"
#include "arch/cuda/launch.cuh"
#include "arch/sm90/attention_backward/params.h"
#include "arch/sm90/attention_backward/rounding_order.h"
#include "arch/sm90/tile/store.cuh"

namespace softfuse::backward::fused {
namespace {

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * ptx::kWarpThreads;

SOFTFUSE_DEVICE void await_head_groups(const Summing& params, const Rounding& rounding) {
  constexpr int kPauseNs = 200;
  constexpr int kMaxPauses = 1 << 20;
  const int* const counts = params.tiles_done(rounding.sequence);
  for (int head_group = rounding.head_groups.begin + threadIdx.x;
       head_group < rounding.head_groups.end; head_group += kThreads) {
    for (int pauses = 0; ptx::load_after_stores(counts[head_group]) < rounding.head_group_tiles;
         ++pauses) {
      // A count that is still short when the tiles have ended would hang it.
      if (pauses > kMaxPauses) __trap();
      pauses < kMaxPauses ? __nanosleep(kPauseNs) : ptx::griddepcontrol_wait();
    }
  }
  __syncthreads();
}

// A warp reads what a warp of the fused kernel held of a dQ tile.
template <class Input, bool kHasHalfPanel>
SOFTFUSE_DEVICE void round_queries(const Summing& params, const Rounding& rounding,
                                   int query_block) {
  __shared__ tile::TmaStaging<Input, kDqTileSide> stagings[kWarps];
  const Sums& sums = params.sums;
  const AttentionProblem& problem = params.problem;
  const Sequence sequence = params.sequence(rounding.sequence);
  const int64_t first_dq_tile = sums.dq_tile_index(params, rounding.head, query_block, 0);
  const float factor = params.dq_and_dk_factor(sequence.index, rounding.head / problem.group());
  for (int part = ptx::warp(); part < sums.shape.dq_tiles() * ptx::kWarpgroupWarps;
       part += kWarps) {
    const int dq_tile = part / ptx::kWarpgroupWarps;
    const int first_row = rounding.rows.size() - params.query_block_rows() +
                          dq_tile / sums.shape.panels() * kDqTileSide +
                          part % ptx::kWarpgroupWarps * kWarpRows;
    if (first_row + kWarpRows <= 0) continue;
    const auto* const first =
        reinterpret_cast<const float4*>(sums.dq_accum + first_dq_tile * kDqTileFloats +
                                        part * kWarpRows * kDqTileSide) +
        ptx::lane();
    const bool is_half_used = kHasHalfPanel && (dq_tile + 1) % sums.shape.panels() == 0;
    std::array<float4, kDqTileSide / 8> quads{};
#pragma unroll
    for (int i = 0; i < kDqTileSide / 8; ++i) {
      if (i < kDqTileSide / 16 || !is_half_used) quads[i] = __ldcs(first + i * ptx::kWarpThreads);
    }
    if (!sums.is_cleared && __ldcg(&sums.tiles_added[first_dq_tile + dq_tile % 2]) == 0) quads = {};
    store_rows(bits_as<tile::Accumulator<kDqTileSide>>(quads), factor, params.gradients.q,
               problem.dim,
               {problem.batch.outer_index(sequence), sequence.queries.begin + rounding.rows.begin,
                rounding.head},
               first_row, dq_tile % sums.shape.panels() * kDqTileSide, stagings[ptx::warp()]);
  }
}

// A thread takes eight columns of a key's dK and dV, and adds the splits in order.
SOFTFUSE_DEVICE void round_keys(const Summing& params, const Rounding& rounding) {
  const Sums& sums = params.sums;
  const AttentionProblem& problem = params.problem;
  const Sequence sequence = params.sequence(rounding.sequence);
  const int outer = problem.batch.outer_index(sequence);
  const int vecs = sums.shape.key_columns() / kVecWidth;
  const Range keys = rounding.rows;
  for (int item = threadIdx.x; item < keys.size() * vecs; item += kThreads) {
    const int token = sequence.keys.begin + keys.begin + item / vecs;
    const int column = item % vecs * kVecWidth;
    const Row splits = Row::of_floats(sums.key_row(params, outer, token, rounding.head, 0), 0);
    Vec8 sum{};
#pragma unroll 4
    for (int split = 0; split < sums.splits; ++split) {
      sum.add(splits.load_whole<float>(split * sums.shape.key_columns() + column));
    }
    if (column < sums.shape.summed_columns()) {
      sum.scale(params.dq_and_dk_factor(sequence.index, rounding.head));
      row_of(params.gradients.k, problem.dim, outer, token, rounding.head).store(column, sum);
    } else {
      sum.scale(params.dv_factor());
      row_of(params.gradients.v, problem.dim_v, outer, token, rounding.head)
          .store(column - sums.shape.summed_columns(), sum);
    }
  }
}

SOFTFUSE_INLINE RoundingOrder order_of(const Summing& params) {
  return {params, params.schedule, !params.sums.tiles_store_dq};
}

struct RoundingParams : Summing {
  int roundings;
};

// Each rounding has a CTA of its own, unless `max_sms` leaves fewer.
template <class Input, bool kLoops, bool kHasHalfPanel>
__global__ __launch_bounds__(kThreads, kLoops ? 1 : 4) void round_sums(
    const __grid_constant__ RoundingParams params) {
  // It may read what earlier kernels wrote, since the tiles let it start only once those had ended.
  ptx::launch_dependents();
  const RoundingOrder order = order_of(params);
  unsigned index = blockIdx.x;
  do {
    if (Rounding rounding; order.find(index, rounding)) {
      await_head_groups(params, rounding);
      if (rounding.side == Side::kQueries) {
        round_queries<Input, kHasHalfPanel>(
            params, rounding, order.first_query_block_of(rounding.sequence) + rounding.run);
      } else {
        round_keys(params, rounding);
      }
    }
  } while (kLoops && (index += gridDim.x) < params.roundings);
  // Later kernels wait for this one alone, so one CTA must outlast the tiles.
  if (blockIdx.x + 1 == gridDim.x) ptx::griddepcontrol_wait();
}

}  // namespace

void launch_rounding(const Summing& params, void* stream) {
  const RoundingParams own{params, static_cast<int>(order_of(params).size())};
  if (own.roundings == 0) return;
  const cuda::Launch shape{cuda::SmLimit::ctas(own.roundings), kThreads, stream};
  const bool has_half_panel =
      params.problem.dim <= params.sums.shape.summed_columns() - kDqTileSide / 2;
  with_half_type(params.problem.q.dtype, [&](auto type) {
    const auto launch = [&]<bool kLoops> {
      has_half_panel ? cuda::launch<round_sums<decltype(type), kLoops, true>>(shape, own)
                     : cuda::launch<round_sums<decltype(type), kLoops, false>>(shape, own);
    };
    shape.ctas < own.roundings ? launch.template operator()<true>()
                               : launch.template operator()<false>();
  });
}

}  // namespace softfuse::backward::fused
