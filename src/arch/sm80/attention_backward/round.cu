// Rounds the float32 dQ accumulator into dQ.
#include "arch/cuda/team.cuh"
#include "arch/sm80/attention_backward/dq_tile.cuh"
#include "arch/sm80/attention_backward/params.h"
#include "ops/attention/backward/query_block.h"

namespace softfuse::backward::sm80 {
namespace {

// For each eight columns of each row of each dQ tile: two of the values of one quad of lanes.
struct RoundQueries : CommonParams {
  static constexpr int kRowItems = kDqTileColumns / kVecWidth;
  static constexpr int kDqTileItems = kDqTileFloats / kVecWidth;

  SOFTFUSE_INLINE void run(int64_t item) const {
    // Unsigned, so that the compiler can join the loads.
    const int vec = static_cast<unsigned>(item) % kRowItems;
    const int row = static_cast<unsigned>(item) / kRowItems % kWarpRows;
    const int64_t dq_tile = item / kDqTileItems;
    const auto* const first = static_cast<const float*>(__builtin_assume_aligned(sums, 16)) +
                              dq_tile * kDqTileFloats +
                              dq_offset(row % 8 * 4, 4 * vec + row / 8 * 2);
    Vec8 values;
#pragma unroll
    for (int column = 0; column < kVecWidth; ++column)
      values.values[column] = first[dq_offset(column / 2, column % 2)];

    const int block_dq_tiles = query_block_rows() / kWarpRows * across;
    const auto place = static_cast<int>(dq_tile % block_dq_tiles);
    QueryBlock(*this, static_cast<int>(dq_tile / block_dq_tiles))
        .store(place / across * kWarpRows + row, place % across * kDqTileColumns + vec * kVecWidth,
               values);
  }

  const float* sums;
  int across;
};

}  // namespace

void launch_rounding(const Params& params, int columns, void* stream) {
  const int64_t rows =
      int64_t{params.problem.heads} * params.query_block_count * params.query_block_rows();
  cuda::launch_aux_kernel(RoundQueries{params, params.dq_accum, columns / kDqTileColumns},
                          rows * columns / kVecWidth, stream);
}

}  // namespace softfuse::backward::sm80
