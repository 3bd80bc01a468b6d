// A tile of keys adds its share of the queries' gradient to memory, so that they need no tiles.
// The scores' gradients pass through shared memory, since every warp needs those of all the keys.
#pragma once

#include "arch/sm80/attention_backward/walk.cuh"

namespace softfuse::backward::sm80 {

template <class Config>
class QuerySums {
 public:
  // Each has a row for each key.
  SOFTFUSE_DEVICE QuerySums(uint32_t keys, uint32_t gradients)
      : keys_{keys}, gradients_{gradients} {}

  template <class Gradients>
  SOFTFUSE_DEVICE void put(const Gradients& gradients, int first_row) const {
#pragma unroll
    for (int i = 0; i < Config::Block::kCount; i += 2) {
      const uint32_t address = gradients_.from_row(first_row).at(
          fragment_row(hw::lane(), 0), 2 * fragment_first_column(hw::lane()), 8 * element_row(i),
          2 * element_column(i));
      *static_cast<uint32_t*>(__cvta_shared_to_generic(address)) = gradients.pair(i);
    }
  }

  // By the whole block, once all rows are put. The next step's barrier keeps them until it is done.
  SOFTFUSE_DEVICE void add_to(float* slot) const {
    __syncthreads();
    const int first_slab = hw::warp() / kAcross * kSlabs;
    const int across = hw::warp() % kAcross;
    tile::Accumulator<kPatchColumns> sums[kSlabs] = {};
    mma::add_tile_product<Config::kArithmetic, Config::kRows / 64, Along::kResult, Along::kResult>(
        sums, mma::ColumnsOf<Config::kRows>{gradients_, 2 * first_slab * kWarpRows},
        mma::ColumnsOf<Config::kRows>{keys_, 2 * across * kPatchColumns});

    float* const own = slot + (first_slab * kAcross + across) * kPatchFloats + hw::lane();
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
#pragma unroll
      for (int i = 0; i < sums[0].kCount; ++i) {
        hw::add_to_global(own + slab * kAcross * kPatchFloats + i * hw::kWarpThreads,
                          sums[slab].values[i]);
      }
    }
  }

 private:
  static constexpr int kAcross = Config::kShape.row_bytes / 2 / kPatchColumns;
  static constexpr int kSlabs = Config::kBlockRows / kWarpRows * kAcross / Config::kShape.warps;

  mma::Tile<Config::kRows> keys_;
  mma::Tile<Config::kRows> gradients_;
};

}  // namespace softfuse::backward::sm80
