// The emulated GPU. Its global memory is the host's, and a launch returns when its last CTA has.
// One host thread may use it.
#pragma once

#include <array>
#include <functional>
#include <vector>

#include "base/hardware.h"

namespace softfuse::emulator {

// Few SMs, so that a tiny problem already gives a persistent CTA several tiles.
constexpr Hardware with_shared_kib(int major, int minor, int kib) {
  return {Device::cuda(0), major, minor, 2, {(kib << 10) - kReservedSharedBytes, kib << 10}};
}

// Shared memory decides the number of pipeline stages, and which backward kernels fit.
#ifdef SOFTFUSE_WITH_HIP
inline constexpr std::array kGpus = {
    Hardware{Device::cuda(0), 9, 4, 2, {64 << 10, 64 << 10}},    // MI300
    Hardware{Device::cuda(0), 9, 5, 2, {160 << 10, 160 << 10}},  // MI350
};
#else
inline constexpr std::array kGpus = {
    with_shared_kib(8, 0, 164),  // A100
    with_shared_kib(8, 6, 100),  // RTX 3090
    with_shared_kib(9, 0, 228),  // H100
};
#endif

struct LaunchShape {
  int ctas;
  int threads;
  int shared_bytes;
};

// The seed decides the order of CTAs, warps and lanes in the launches that follow.
void reset_gpu(const Hardware& hardware, unsigned seed);
const Hardware& gpu_hardware();
// Since the last reset.
const std::vector<LaunchShape>& launches();

// Runs `kernel` as each thread of the grid, one CTA after another. Throws `Fault`.
void launch_grid(const LaunchShape& shape, const std::function<void()>& kernel);

}  // namespace softfuse::emulator
