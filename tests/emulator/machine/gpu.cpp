#include "machine/gpu.h"

#include <algorithm>
#include <numeric>
#include <random>

#include "base/errors.h"
#include "machine/cta.h"
#include "machine/memory.h"

namespace softfuse::emulator {
namespace {

struct Gpu {
  Hardware hardware = kGpus[0];
  std::mt19937 order;
  std::vector<LaunchShape> launches;
};

Gpu gpu;

}  // namespace

void reset_gpu(const Hardware& hardware, unsigned seed) {
  gpu = {hardware, std::mt19937(seed), {}};
}

const Hardware& gpu_hardware() { return gpu.hardware; }

const std::vector<LaunchShape>& launches() { return gpu.launches; }

void launch_grid(const LaunchShape& shape, const std::function<void()>& kernel) {
  if (shape.ctas < 1 || shape.threads < 1 || shape.threads > kMaxCtaThreads ||
      shape.shared_bytes > gpu.hardware.shared.cta_bytes) {
    throw Fault(text("cannot launch ", shape.ctas, " CTAs of ", shape.threads, " threads and ",
                     shape.shared_bytes, " bytes of shared memory"));
  }
  gpu.launches.push_back(shape);
  special_registers.nctaid.x = shape.ctas;
  special_registers.ntid.x = shape.threads;

  std::vector<unsigned> ctas(shape.ctas);
  std::iota(ctas.begin(), ctas.end(), 0);
  std::shuffle(ctas.begin(), ctas.end(), gpu.order);
  for (const unsigned cta : ctas) {
    special_registers.ctaid.x = cta;
    reset_shared_memory(shape.shared_bytes);
    run_cta(shape.threads, gpu.order, kernel);
    if (has_overrun_shared_memory()) throw Fault(text("CTA ", cta, " overran its shared memory"));
  }
}

}  // namespace softfuse::emulator
