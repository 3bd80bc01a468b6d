// A consumer warpgroup's way through a ring of stages that several blocks fill.
#pragma once

#include <cstdint>

#include "arch/sm90/ptx/cluster.cuh"
#include "arch/sm90/ptx/wgmma.cuh"
#include "arch/sm90/tile/pipeline.cuh"

namespace softfuse::gemm {

// All calls are made by the whole warpgroup.
template <int kStages>
class Mainloop {
 public:
  // `fillers` is a mask of ranks in the cluster.
  SOFTFUSE_DEVICE Mainloop(tile::Ring<kStages>& ring, uint32_t fillers)
      : ring_(ring), fillers_(fillers) {}

  // Calls `start(slot)` to begin each stage's products, and returns with the last under way. A
  // stage is released once the next one's have begun.
  template <class Start>
  SOFTFUSE_DEVICE void stream(int stages, Start start) {
#pragma unroll 1
    for (int done = 0; done < stages; ++done) {
      start(await());
      hw::wait_for_products<1>();
      release(done > 0);
      hold();
    }
  }

  SOFTFUSE_DEVICE void skip(int stages) { place_.advance(stages); }

  // The parts of that, for other loops. The next stage is awaited, then held, then released.
  SOFTFUSE_DEVICE int await() {
    ring_.wait(place_);
    return place_.slot;
  }

  SOFTFUSE_DEVICE void hold() {
    held_ = place_;
    place_.advance();
  }

  SOFTFUSE_DEVICE void release(bool is_held) {
    if (is_held && (fillers_ >> hw::lane() & 1) != 0) {
      hw::arrive_in_block(ring_.emptied(held_), hw::lane());
    }
    __syncwarp();
  }

 private:
  tile::Ring<kStages>& ring_;
  uint32_t fillers_;
  tile::Cursor<kStages> place_;
  tile::Cursor<kStages> held_;
};

}  // namespace softfuse::gemm
