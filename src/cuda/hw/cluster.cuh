// Two blocks that run side by side, and reach each other's shared memory.
#pragma once

#include <cuda.h>

#include <cstdint>

#include "cuda/hw/barrier.cuh"
#include "cuda/hw/tma.cuh"

namespace softfuse::hw {

inline constexpr int kPairBlocks = 2;

SOFTFUSE_DEVICE int rank_in_pair() { return blockIdx.x % kPairBlocks; }

// By every thread of both blocks. Neither may start or end while the other could still reach it.
SOFTFUSE_DEVICE void sync_pair() {
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

SOFTFUSE_DEVICE uint32_t address_in_block(uint32_t address, int rank) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
  return address;
}

// Arrives at that block's copy of the barrier.
SOFTFUSE_DEVICE void arrive_in_block(Barrier& barrier, int rank) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(
                   address_in_block(barrier.address(), rank))
               : "memory");
}

// Writes that block's copy of `slot`, and arrives at its barrier once the words are there.
SOFTFUSE_DEVICE void send_to_block(uint4 words, uint4& slot, Barrier& filled, int rank) {
  asm volatile(
      "mbarrier.arrive.expect_tx.shared::cluster.b64 _, [%1], 16;\n"
      "st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%2, %3, %4, %5}, "
      "[%1];" ::"r"(address_in_block(shared_address(&slot), rank)),
      "r"(address_in_block(filled.address(), rank)), "r"(words.x), "r"(words.y), "r"(words.z),
      "r"(words.w)
      : "memory");
}

// One read of L2 fills the same place in both blocks, and counts at both barriers.
SOFTFUSE_DEVICE void load_box_for_pair(const CUtensorMap& map, BoxOrigin box, uint32_t destination,
                                       Barrier& arrived, uint64_t policy) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster.L2::cache_hint [%0], [%1, {%2, %3, %4, %5, %6}], [%7], %8, %9;" ::"r"(
          destination),
      "l"(&map), "r"(box.at[0]), "r"(box.at[1]), "r"(box.at[2]), "r"(box.at[3]), "r"(box.at[4]),
      "r"(arrived.address()), "h"(uint16_t{(1 << kPairBlocks) - 1}), "l"(policy)
      : "memory");
}

}  // namespace softfuse::hw
