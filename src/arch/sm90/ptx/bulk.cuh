// Bulk copies (cp.async.bulk) to global memory, and how several CTAs put theirs in order.
#pragma once

#include <cstdint>

#include "arch/cuda/ptx/warp.cuh"

namespace softfuse::ptx {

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
