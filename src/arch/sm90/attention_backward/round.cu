// Turns the fused kernel's float32 sums into gradients, while that kernel still runs. Memory has
// little else to do then. Blocks start on whichever multiprocessors it leaves, and each waits for
// just the strips that add to its rows.
#include "arch/cuda/attention_backward/store.cuh"
#include "arch/cuda/launch.cuh"
#include "arch/sm90/attention_backward/params.h"
#include "arch/sm90/attention_backward/rounding_order.h"
#include "arch/sm90/ptx/bulk.cuh"
#include "arch/sm90/tile/store.cuh"

namespace softfuse::backward::fused {
namespace {

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * hw::kWarpThreads;

SOFTFUSE_DEVICE void await_strips(const Summing& params, const Rounding& rounding) {
  constexpr int kPauseNs = 200;
  constexpr int kMostPauses = 1 << 20;
  const int* const counts = params.tiles_done(rounding.sequence);
  for (int strip = rounding.strips.begin + threadIdx.x; strip < rounding.strips.end;
       strip += kThreads) {
    for (int pauses = 0; hw::load_after_stores(counts[strip]) < rounding.strip_tiles; ++pauses) {
      // A count that is still short when the tiles have ended would hang it.
      if (pauses > kMostPauses) __trap();
      pauses < kMostPauses ? __nanosleep(kPauseNs) : hw::wait_for_previous_kernel();
    }
  }
  __syncthreads();
}

// A warp takes up what a warp of the fused kernel held of a square.
template <class Given>
SOFTFUSE_DEVICE void round_queries(const Summing& params, const Rounding& rounding, int slot) {
  __shared__ tile::TmaStaging<Given, kSquareSide> stagings[kWarps];
  const Sums& sums = params.sums;
  const AttentionProblem& problem = params.problem;
  const Sequence sequence = params.sequence(rounding.sequence);
  const int64_t first_square = sums.square_index(params, rounding.head, slot, 0);
  const float factor = params.dq_and_dk_factor(sequence.index, rounding.head / problem.group());
  for (int part = hw::warp(); part < sums.shape.squares() * hw::kWarpgroupWarps; part += kWarps) {
    const int square = part / hw::kWarpgroupWarps;
    const int first_row = rounding.rows.begin + square / sums.shape.panels() * kSquareSide +
                          part % hw::kWarpgroupWarps * kWarpRows;
    if (first_row + kWarpRows <= 0) continue;
    const auto* const first =
        reinterpret_cast<const float4*>(sums.of_queries + first_square * kSquareFloats +
                                        part * kWarpRows * kSquareSide) +
        hw::lane();
    std::array<float4, kSquareSide / 8> quads;
#pragma unroll
    for (int i = 0; i < kSquareSide / 8; ++i) quads[i] = __ldcs(first + i * hw::kWarpThreads);
    if (__ldcg(&sums.tiles_added[first_square + square % 2]) == 0) quads = {};
    store_rows(bits_as<tile::Accumulator<kSquareSide>>(quads), factor, params.gradients.q,
               problem.dim,
               {problem.batch.outer_index(sequence), sequence.queries.begin, rounding.head},
               first_row, square % sums.shape.panels() * kSquareSide, stagings[hw::warp()]);
  }
}

// A thread takes eight columns of a key's two gradients, and adds the splits in order.
SOFTFUSE_DEVICE void round_keys(const Summing& params, const Rounding& rounding) {
  const Sums& sums = params.sums;
  const AttentionProblem& problem = params.problem;
  const Sequence sequence = params.sequence(rounding.sequence);
  const int outer = problem.batch.outer_index(sequence);
  const int octets = sums.shape.key_columns() / kOctet;
  const Range keys{greater(rounding.rows.begin, 0), rounding.rows.end};
  for (int item = threadIdx.x; item < keys.size() * octets; item += kThreads) {
    const int token = sequence.keys.begin + keys.begin + item / octets;
    const int column = item % octets * kOctet;
    const Row splits = Row::of_floats(sums.key_row(params, outer, token, rounding.head, 0), 0);
    Octet sum{};
#pragma unroll 4
    for (int split = 0; split < sums.splits; ++split) {
      sum.add(splits.load_whole<float>(split * sums.shape.key_columns() + column));
    }
    if (column < sums.shape.dim) {
      sum.scale(params.dq_and_dk_factor(sequence.index, rounding.head));
      row_of(params.gradients.k, problem.dim, outer, token, rounding.head).store(column, sum);
    } else {
      sum.scale(params.dv_factor());
      row_of(params.gradients.v, problem.dim_v, outer, token, rounding.head)
          .store(column - sums.shape.dim, sum);
    }
  }
}

template <class Given>
__global__ __launch_bounds__(kThreads, 4) void round_sums(const __grid_constant__ Summing params) {
  // Later kernels wait for this one alone, so one block must outlast the tiles. The others may read
  // what earlier kernels wrote, since the tiles let this one start only once those had ended.
  if (blockIdx.x + 1 == gridDim.x) hw::wait_for_previous_kernel();
  hw::let_next_kernel_start();
  const RoundingOrder order(params, params.schedule);
  if (Rounding rounding; order.find(blockIdx.x, rounding)) {
    await_strips(params, rounding);
    if (rounding.side == Side::kQueries) {
      round_queries<Given>(params, rounding, order.first_slot_of(rounding.sequence) + rounding.run);
    } else {
      round_keys(params, rounding);
    }
  }
}

}  // namespace

void launch_rounding(const Summing& params, void* stream) {
  const auto blocks = static_cast<int>(RoundingOrder(params, params.schedule).size());
  cuda::launch(
      params.problem.q.dtype == DType::kBFloat16 ? round_sums<BFloat16> : round_sums<Float16>,
      {.blocks = blocks, .threads = kThreads, .stream = stream, .overlaps_previous = true}, params);
}

}  // namespace softfuse::backward::fused
