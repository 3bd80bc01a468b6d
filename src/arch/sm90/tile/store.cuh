// A warp's way from an accumulator to global memory, through stmatrix and TMA.
#pragma once

#include "arch/cuda/tile/store.cuh"
#include "arch/sm90/tile/shared_tile.cuh"

namespace softfuse::tile {

struct MatrixStores {
  // Before the tile is refilled, and before the CTA ends.
  SOFTFUSE_DEVICE static void wait_until_sent() {
    ptx::bulk_wait_read();
    __syncwarp();
  }

  SOFTFUSE_DEVICE static void put(std::byte* tile, int byte, const uint32_t (&pairs)[4]) {
    const int own = (byte / 2 + ptx::lane() / 16 * 8) * 2;
    ptx::stmatrix(ptx::shared_address(tile) + swizzled_offset(kWarpRows, ptx::lane() % 16, own),
                  pairs);
  }
};

template <class Element, int kColumns>
struct TmaStaging : Staging<Element, kColumns, MatrixStores> {
  // Writes all 16 rows in the background. Columns past the tensor's last are dropped.
  // `run.origin(column)` is where they go.
  template <class Run = RowRun>
  SOFTFUSE_DEVICE void send(const CUtensorMap& map, Run run, int first) {
    using Tile = SharedTile<Element, kWarpRows, kColumns>;
    ptx::fence_proxy_async();
    __syncwarp();
    if (ptx::elect_one()) {
#pragma unroll
      for (int panel = 0; panel < Tile::kPanels; ++panel) {
        ptx::tma_store(map, run.origin(first + panel * Tile::kPanelColumns),
                       ptx::shared_address(this->bytes_) + panel * Tile::kPanelBytes);
      }
      ptx::bulk_commit();
    }
  }
};

}  // namespace softfuse::tile
