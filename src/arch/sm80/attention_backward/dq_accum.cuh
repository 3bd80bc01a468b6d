// A tile of keys adds its share of dQ to memory, so that the queries need no tiles. dS passes
// through shared memory, since every warp needs it for all the keys.
#pragma once

#include "arch/sm80/attention_backward/dq_tile.cuh"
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
    if (kDown * kAcross < Config::kShape.warps && ptx::warp() >= kDown * kAcross) return;
    const int first_m_tile = ptx::warp() / kAcross * kMTiles;
    const int across = ptx::warp() % kAcross;
    tile::Accumulator<kDqTileColumns> sums[kMTiles] = {};
    mma::add_tile_gemm<Config::kArithmetic, Config::kRows / 64, Along::kResult, Along::kResult>(
        sums, mma::ColumnsOf<Config::kRows>{ds_, 2 * first_m_tile * kWarpRows},
        mma::ColumnsOf<Config::kRows>{keys_, 2 * across * kDqTileColumns});

    float* const own =
        query_block + (first_m_tile * kAcross + across) * kDqTileFloats + dq_offset(ptx::lane(), 0);
#pragma unroll
    for (int m_tile = 0; m_tile < kMTiles; ++m_tile) {
#pragma unroll
      for (int i = 0; i < sums[0].kCount; i += kAtomicFloats) {
        float* const address = own + m_tile * kAcross * kDqTileFloats + dq_offset(0, i);
        DqAtomic values;
        memcpy(&values, sums[m_tile].values + i, sizeof(values));
        ptx::add_to_global(reinterpret_cast<DqAtomic*>(address), values);
      }
    }
  }

 private:
  // The warps that have a share, across the block's columns and down its rows.
  static constexpr int kAcross = Config::kShape.row_bytes / 2 / kDqTileColumns;
  static constexpr int kDown = Config::kShape.warps / kAcross;
  static constexpr int kMTiles = Config::kBlockRows / kWarpRows / kDown;

  mma::Tile<Config::kRows> keys_;
  mma::Tile<Config::kRows> ds_;
};

}  // namespace softfuse::backward::sm80
