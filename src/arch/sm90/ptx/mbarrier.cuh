// The mbarrier, which counts both arrivals and the bytes of asynchronous copies.
#pragma once

#include <cstdint>

#include "arch/cuda/ptx/barrier.cuh"
#include "arch/sm90/ptx/warpgroup.cuh"

namespace softfuse::ptx {

// Lives in shared memory. A phase ends when it has had its arrivals and its expected bytes.
class Mbarrier {
 public:
  SOFTFUSE_DEVICE void init(int arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(address()), "r"(arrivals));
  }

  SOFTFUSE_DEVICE void arrive() {
    asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(address()) : "memory");
  }

  // One arrival for a whole warp, after what all its lanes have done.
  SOFTFUSE_DEVICE void arrive_by_warp() {
    __syncwarp();
    if (elect_one()) arrive();
    __syncwarp();
  }

  // Without a branch.
  SOFTFUSE_DEVICE void arrive_if(bool condition) {
    asm volatile(
        "{ .reg .pred p; setp.ne.u32 p, %1, 0; @p mbarrier.arrive.shared.b64 _, [%0]; }" ::"r"(
            address()),
        "r"(uint32_t{condition})
        : "memory");
  }

  SOFTFUSE_DEVICE void arrive_expect_tx(int bytes) {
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
  uint64_t state_;
};

// Between initialising mbarriers and the CTA-wide sync that precedes their first use.
SOFTFUSE_DEVICE void fence_mbarrier_init() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

}  // namespace softfuse::ptx
