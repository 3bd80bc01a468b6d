// A tile of keys adds its share of dQ to memory, so that the queries need no tiles. dS passes
// through shared memory, since every warp needs it for all the keys.
#pragma once

#include "arch/sm80/attention_backward/walk.cuh"

namespace softfuse::backward::sm80 {

template <class Config>
class DqAccum {
 public:
  // Each has a row for each key.
  SOFTFUSE_DEVICE DqAccum(uint32_t keys, uint32_t ds) : keys_{keys}, ds_{ds} {}

  SOFTFUSE_DEVICE void put(const auto& ds, int first_row) const {
#pragma unroll
    for (int i = 0; i < Config::Block::kCount; i += 2) {
      const uint32_t address = ds_.from_row(first_row).at(
          fragment_row(ptx::lane(), 0), 2 * fragment_first_column(ptx::lane()), 8 * element_row(i),
          2 * element_column(i));
      *static_cast<uint32_t*>(__cvta_shared_to_generic(address)) = ds.pair(i);
    }
  }

  // By the whole CTA, once all rows are put. The next step's barrier keeps them until it is done.
  SOFTFUSE_DEVICE void add_to(float* query_block) const {
    __syncthreads();
    const int first_m_tile = ptx::warp() / kAcross * kMTiles;
    const int across = ptx::warp() % kAcross;
    tile::Accumulator<kDqTileColumns> sums[kMTiles] = {};
    mma::add_tile_gemm<Config::kArithmetic, Config::kRows / 64, Along::kResult, Along::kResult>(
        sums, mma::ColumnsOf<Config::kRows>{ds_, 2 * first_m_tile * kWarpRows},
        mma::ColumnsOf<Config::kRows>{keys_, 2 * across * kDqTileColumns});

    float* const own =
        query_block + (first_m_tile * kAcross + across) * kDqTileFloats + ptx::lane();
#pragma unroll
    for (int m_tile = 0; m_tile < kMTiles; ++m_tile) {
#pragma unroll
      for (int i = 0; i < sums[0].kCount; ++i) {
        ptx::add_to_global(own + m_tile * kAcross * kDqTileFloats + i * ptx::kWarpThreads,
                           sums[m_tile].values[i]);
      }
    }
  }

 private:
  static constexpr int kAcross = Config::kShape.row_bytes / 2 / kDqTileColumns;
  static constexpr int kMTiles = Config::kBlockRows / kWarpRows * kAcross / Config::kShape.warps;

  mma::Tile<Config::kRows> keys_;
  mma::Tile<Config::kRows> ds_;
};

}  // namespace softfuse::backward::sm80
