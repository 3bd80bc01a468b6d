// TMA: one thread asks for a box of a tensor or a run of bytes, and an mbarrier counts them.
#pragma once

#include <cuda.h>

#include <cstdint>

#include "arch/sm90/ptx/mbarrier.cuh"

namespace softfuse::ptx {

struct BoxOrigin {
  int at[5];  // Innermost axis first
};

// How long L2 should keep what a copy reads.
enum class Reuse : uint8_t { kOnce, kUsual, kOften };

SOFTFUSE_DEVICE uint64_t cache_policy(Reuse reuse) {
  uint64_t once;
  uint64_t usual;
  uint64_t often;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(once));
  asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(usual));
  asm("createpolicy.fractional.L2::evict_last.b64 %0;" : "=l"(often));
  if (reuse == Reuse::kUsual) return usual;
  return reuse == Reuse::kOnce ? once : often;
}

SOFTFUSE_DEVICE void tma_load(const CUtensorMap& map, BoxOrigin box, uint32_t destination,
                              Mbarrier& arrived, uint64_t policy) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
      "[%0], [%1, {%2, %3, %4, %5, %6}], [%7], %8;" ::"r"(destination),
      "l"(&map), "r"(box.at[0]), "r"(box.at[1]), "r"(box.at[2]), "r"(box.at[3]), "r"(box.at[4]),
      "r"(arrived.address()), "l"(policy)
      : "memory");
}

SOFTFUSE_DEVICE void tma_prefetch(const CUtensorMap& map, BoxOrigin box) {
  asm volatile("cp.async.bulk.prefetch.tensor.5d.L2.global [%0, {%1, %2, %3, %4, %5}];" ::"l"(&map),
               "r"(box.at[0]), "r"(box.at[1]), "r"(box.at[2]), "r"(box.at[3]), "r"(box.at[4]));
}

// Between a thread's ordinary writes to shared memory and TMA's or wgmma's reading them.
SOFTFUSE_DEVICE void fence_proxy_async() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// Unlike a load's, a store's coordinates must not be negative.
SOFTFUSE_DEVICE void tma_store(const CUtensorMap& map, BoxOrigin box, uint32_t source) {
  asm volatile(
      "cp.async.bulk.tensor.5d.global.shared::cta.bulk_group.L2::cache_hint "
      "[%0, {%1, %2, %3, %4, %5}], [%6], %7;" ::"l"(&map),
      "r"(box.at[0]), "r"(box.at[1]), "r"(box.at[2]), "r"(box.at[3]), "r"(box.at[4]), "r"(source),
      "l"(cache_policy(Reuse::kOnce))
      : "memory");
}

SOFTFUSE_DEVICE void bulk_commit() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// Until this thread's committed stores have read their shared memory.
SOFTFUSE_DEVICE void bulk_wait_read() {
  asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
}

SOFTFUSE_DEVICE void bulk_load(const void* source, int bytes, uint32_t destination,
                               Mbarrier& arrived) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(destination),
      "l"(source), "r"(bytes), "r"(arrived.address())
      : "memory");
}

SOFTFUSE_DEVICE void prefetch_tensormap(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
}

SOFTFUSE_DEVICE void bulk_store(void* destination, uint32_t source, int bytes) {
  asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;" ::"l"(destination),
               "r"(source), "r"(bytes)
               : "memory");
}

SOFTFUSE_DEVICE void bulk_reduce_add(float* sums, uint32_t source, int bytes) {
  asm volatile(
      "cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;" ::"l"(sums),
      "r"(source), "r"(bytes)
      : "memory");
}

SOFTFUSE_DEVICE void bulk_wait() {
  asm volatile("cp.async.bulk.wait_group 0; fence.proxy.async.global;" ::: "memory");
}

// These put the finished stores of several CTAs in order, through a number in global memory.
SOFTFUSE_DEVICE void set_after_stores(int& number, int value) {
  asm volatile("st.release.gpu.global.s32 [%0], %1;" ::"l"(&number), "r"(value) : "memory");
}

SOFTFUSE_DEVICE void count_after_stores(int& number) {
  asm volatile("red.release.gpu.global.add.s32 [%0], 1;" ::"l"(&number) : "memory");
}

SOFTFUSE_DEVICE int load_after_stores(const int& number) {
  int seen;
  asm volatile("ld.acquire.gpu.global.s32 %0, [%1]; fence.proxy.async.global;"
               : "=r"(seen)
               : "l"(&number)
               : "memory");
  return seen;
}

}  // namespace softfuse::ptx
