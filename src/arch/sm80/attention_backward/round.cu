// Rounds the float32 dQ accumulator into dQ.
#include "arch/cuda/team.cuh"
#include "arch/sm80/attention_backward/params.h"
#include "ops/attention/backward/query_block.h"

namespace softfuse::backward::sm80 {
namespace {

// For each eight columns of each row of each dQ tile: two of the values of one quad of lanes.
struct RoundQueries : CommonParams {
  static constexpr int kRowItems = kDqTileColumns / kVecWidth;
  static constexpr int kDqTileItems = kDqTileFloats / kVecWidth;

  SOFTFUSE_INLINE void run(int64_t item) const {
    const int vec = item % kRowItems;
    const int row = item / kRowItems % kWarpRows;
    const int64_t dq_tile = item / kDqTileItems;
    const float* const first = sums + dq_tile * kDqTileFloats + (4 * vec + row / 8 * 2) * 32;
    const float4 even = reinterpret_cast<const float4*>(first)[row % 8];
    const float4 odd = reinterpret_cast<const float4*>(first + 32)[row % 8];

    const int block_dq_tiles = query_block_rows() / kWarpRows * across;
    const auto place = static_cast<int>(dq_tile % block_dq_tiles);
    QueryBlock(*this, static_cast<int>(dq_tile / block_dq_tiles))
        .store(place / across * kWarpRows + row, place % across * kDqTileColumns + vec * kVecWidth,
               {even.x, odd.x, even.y, odd.y, even.z, odd.z, even.w, odd.w});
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
