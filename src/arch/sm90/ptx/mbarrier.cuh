// The mbarrier, which counts both arrivals and the bytes of asynchronous copies.
#pragma once

#include <cstdint>

#include "arch/cuda/ptx/barrier.cuh"
#include "arch/sm90/ptx/warpgroup.cuh"

namespace softfuse::ptx {

// compute-sanitizer's racecheck does not see that one lane arrives for its whole warp. In a build
// for that tool an arrival has a part for each lane, and each makes its own part of the warp's.
#ifdef SOFTFUSE_FOR_RACECHECK
inline constexpr int kArrivalParts = kWarpThreads;
#else
inline constexpr int kArrivalParts = 1;
#endif

// Whether this lane has a part in its warp's arrival.
SOFTFUSE_DEVICE bool arrives_for_warp() { return kArrivalParts > 1 || elect_one(); }

// Lives in shared memory. A phase ends when it has had its arrivals and its expected bytes.
class Mbarrier {
 public:
  SOFTFUSE_DEVICE void init(int arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(address()),
                 "r"(arrivals * kArrivalParts));
  }

  SOFTFUSE_DEVICE void arrive() {
    arrive_with_other_parts();
    arrive_with_own_part();
  }

  // One arrival for a whole warp, whose lanes have met.
  SOFTFUSE_DEVICE void arrive_for_warp() {
    if (arrives_for_warp()) arrive_with_own_part();
  }

  // The same after what all its lanes have done.
  SOFTFUSE_DEVICE void arrive_by_warp() {
    __syncwarp();
    arrive_for_warp();
    __syncwarp();
  }

  // Without a branch.
  SOFTFUSE_DEVICE void arrive_if(bool condition) {
    if (condition) arrive_with_other_parts();
    asm volatile(
        "{ .reg .pred p; setp.ne.u32 p, %1, 0; @p mbarrier.arrive.shared.b64 _, [%0]; }" ::"r"(
            address()),
        "r"(uint32_t{condition})
        : "memory");
  }

  SOFTFUSE_DEVICE void arrive_expect_tx(int bytes) {
    arrive_with_other_parts();
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(address()), "r"(bytes)
                 : "memory");
  }

  // The phase does not end before this thread's cp.async copies so far have landed. It is not an
  // arrival. As in NVIDIA's own kernels, wgmma then reads them with no fence in between.
  SOFTFUSE_DEVICE void cp_async_arrive() {
    asm volatile("cp.async.mbarrier.arrive.shared.b64 [%0];" ::"r"(address()) : "memory");
  }

  // Returns once the phase with this parity has ended.
  SOFTFUSE_DEVICE void wait(uint32_t parity) {
    asm volatile(
        "{ .reg .pred p;\n"
        "again: mbarrier.try_wait.parity.shared.b64 p, [%0], %1;\n"
        "@!p bra again; }" ::"r"(address()),
        "r"(parity)
        : "memory");
  }

  // Ends the kernel with an error after some ten seconds, where a fault would otherwise hang it.
  SOFTFUSE_DEVICE void wait_or_trap(uint32_t parity) {
    asm volatile(
        "{ .reg .pred p; .reg .u32 start, now;\n"
        "mbarrier.try_wait.parity.shared.b64 p, [%0], %1;\n"
        "@p bra done;\n"
        "mov.u32 start, %%clock_hi;\n"
        "again: mbarrier.try_wait.parity.shared.b64 p, [%0], %1;\n"
        "@p bra done;\n"
        "mov.u32 now, %%clock_hi;\n"
        "sub.u32 now, now, start;\n"
        "setp.le.s32 p, now, 4;\n"
        "@p bra again;\n"
        "trap;\n"
        "done: }" ::"r"(address()),
        "r"(parity)
        : "memory");
  }

  // Does not wait.
  SOFTFUSE_DEVICE bool test_wait(uint32_t parity) {
    uint32_t ended;
    asm volatile(
        "{ .reg .pred p; mbarrier.test_wait.parity.shared.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
        : "=r"(ended)
        : "r"(address()), "r"(parity)
        : "memory");
    return ended != 0;
  }

  SOFTFUSE_DEVICE uint32_t address() const { return shared_address(&state_); }

 private:
  SOFTFUSE_DEVICE void arrive_with_own_part() {
    asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(address()) : "memory");
  }

  SOFTFUSE_DEVICE void arrive_with_other_parts() {
    if constexpr (kArrivalParts > 1) {
      asm volatile("mbarrier.arrive.shared.b64 _, [%0], %1;" ::"r"(address()),
                   "n"(kArrivalParts - 1)
                   : "memory");
    }
  }

  uint64_t state_;
};

// Between initialising mbarriers and the CTA-wide sync that precedes their first use.
SOFTFUSE_DEVICE void fence_mbarrier_init() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

}  // namespace softfuse::ptx
