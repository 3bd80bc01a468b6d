// Waiting: for data in shared memory, for other warpgroups, and for the previous kernel.
#pragma once

#include <cstdint>

#include "cuda/hw/warp.cuh"

namespace softfuse::hw {

// Lives in shared memory. A phase ends when it has had its arrivals and its expected bytes.
class Barrier {
 public:
  SOFTFUSE_DEVICE void init(int arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(address()), "r"(arrivals));
  }

  SOFTFUSE_DEVICE void arrive() {
    asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(address()) : "memory");
  }

  SOFTFUSE_DEVICE void arrive_and_expect(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(address()), "r"(bytes)
                 : "memory");
  }

  // The phase does not end before this thread's asynchronous copies so far have landed. It is not
  // an arrival. As in NVIDIA's own kernels, wgmma then reads them with no fence in between.
  SOFTFUSE_DEVICE void also_wait_for_copies() {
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
  SOFTFUSE_DEVICE bool has_ended(uint32_t parity) {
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

// Between initialising barriers and the block-wide sync that precedes their first use.
SOFTFUSE_DEVICE void publish_barriers() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

// Named barriers; number 0 belongs to __syncthreads.
template <int kThreads>
SOFTFUSE_DEVICE void sync_at(int barrier) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "n"(kThreads) : "memory");
}

template <int kThreads>
SOFTFUSE_DEVICE void arrive_at(int barrier) {
  asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "n"(kThreads) : "memory");
}

// Before Hopper, kernels never overlap.
SOFTFUSE_DEVICE void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

SOFTFUSE_DEVICE void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

}  // namespace softfuse::hw
