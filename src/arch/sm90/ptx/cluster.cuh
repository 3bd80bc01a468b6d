// Clusters: a few CTAs that run side by side, and reach each other's shared memory.
#pragma once

#include <cuda.h>

#include <cstddef>
#include <cstdint>

#include "arch/sm90/ptx/tma.cuh"

namespace softfuse::ptx {

inline constexpr int kPairCtas = 2;
inline constexpr uint16_t kBothCtas = 0b11;

SOFTFUSE_DEVICE int rank_in_pair() { return blockIdx.x % kPairCtas; }

// By every thread of every CTA. None may start or end while another could still reach it.
SOFTFUSE_DEVICE void cluster_sync() {
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

// On both sides of an mbarrier, between one CTA's writes to global memory and another's reads.
SOFTFUSE_DEVICE void fence_cluster() { asm volatile("fence.acq_rel.cluster;" ::: "memory"); }

SOFTFUSE_DEVICE uint32_t address_in_cta(uint32_t address, int rank) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
  return address;
}

// Makes that many of the `kArrivalParts` at that CTA's copy of the mbarrier.
template <int kParts = kArrivalParts>
SOFTFUSE_DEVICE void arrive_in_cta(Mbarrier& barrier, int rank) {
  if constexpr (kParts > 0) {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0], %1;" ::"r"(
                     address_in_cta(barrier.address(), rank)),
                 "n"(kParts)
                 : "memory");
  }
}

// One arrival for a whole warp, whose lanes have met.
SOFTFUSE_DEVICE void arrive_in_cta_for_warp(Mbarrier& barrier, int rank) {
  if (arrives_for_warp()) arrive_in_cta<1>(barrier, rank);
}

SOFTFUSE_DEVICE void expect_in_cta(Mbarrier& full_barrier, int bytes, int rank) {
  arrive_in_cta<kArrivalParts - 1>(full_barrier, rank);
  asm volatile("mbarrier.arrive.expect_tx.shared::cluster.b64 _, [%0], %1;" ::"r"(
                   address_in_cta(full_barrier.address(), rank)),
               "r"(bytes)
               : "memory");
}

// Writes that CTA's copy of `destination`. The bytes count at its mbarrier.
SOFTFUSE_DEVICE void store_in_cta(uint4 words, uint4& destination, Mbarrier& full_barrier,
                                  int rank) {
  asm volatile(
      "st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%2, %3, %4, %5}, "
      "[%1];" ::"r"(address_in_cta(shared_address(&destination), rank)),
      "r"(address_in_cta(full_barrier.address(), rank)), "r"(words.x), "r"(words.y), "r"(words.z),
      "r"(words.w)
      : "memory");
}

// Both at once: it arrives when the words are there.
SOFTFUSE_DEVICE void send_to_cta(uint4 words, uint4& destination, Mbarrier& full_barrier,
                                 int rank) {
  expect_in_cta(full_barrier, sizeof(words), rank);
  store_in_cta(words, destination, full_barrier, rank);
}

// The same for a value in this CTA's shared memory, which must stay as it is until it arrives.
template <class T>
SOFTFUSE_DEVICE void copy_to_cta(const T& value, Mbarrier& full_barrier, int rank) {
  expect_in_cta(full_barrier, sizeof(T), rank);
  asm volatile(
      "cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes [%0], [%1], %3, "
      "[%2];" ::"r"(address_in_cta(shared_address(&value), rank)),
      "r"(shared_address(&value)), "r"(address_in_cta(full_barrier.address(), rank)), "n"(sizeof(T))
      : "memory");
}

// One read of L2 fills the same place in the CTAs of a mask of ranks, and counts at each mbarrier.
SOFTFUSE_DEVICE void tma_load_multicast(uint16_t cta_mask, const CUtensorMap& map, BoxOrigin box,
                                        uint32_t destination, Mbarrier& arrived, uint64_t policy) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster.L2::cache_hint [%0], [%1, {%2, %3, %4, %5, %6}], [%7], %8, %9;" ::"r"(
          destination),
      "l"(&map), "r"(box.at[0]), "r"(box.at[1]), "r"(box.at[2]), "r"(box.at[3]), "r"(box.at[4]),
      "r"(arrived.address()), "h"(cta_mask), "l"(policy)
      : "memory");
}

SOFTFUSE_DEVICE void bulk_load_multicast(uint16_t cta_mask, const std::byte* source, int bytes,
                                         uint32_t destination, Mbarrier& arrived, uint64_t policy) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
      ".L2::cache_hint [%0], [%1], %2, [%3], %4, %5;" ::"r"(destination),
      "l"(source), "r"(bytes), "r"(arrived.address()), "h"(cta_mask), "l"(policy)
      : "memory");
}

// On both sides of an mbarrier, between ordinary writes to global memory and TMA's reading them.
SOFTFUSE_DEVICE void fence_proxy_async_global() {
  asm volatile("fence.acq_rel.cluster; fence.proxy.async.global;" ::: "memory");
}

}  // namespace softfuse::ptx
